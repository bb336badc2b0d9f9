"""Real servers for the launchers' tests: sshd, Slurm and Kubernetes' control plane, all on loopback."""

import contextlib
import json
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from processes import free_port


def programs(*names):
    """Returns their paths, or skips the test."""
    paths = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in names]
    if missing := [name for name, path in zip(names, paths, strict=True) if not path]:
        pytest.skip(f"{missing[0]} is not installed.")
    return paths


def is_real_root():
    """The root of a user namespace cannot set groups, which sshd and slurmd do when they run as root."""
    return os.geteuid() == 0 and Path("/proc/self/setgroups").read_text().strip() == "allow"


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def output_of(*arguments, **options):
    done = subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def succeeds(*arguments):
    return subprocess.run([*map(str, arguments)], capture_output=True).returncode == 0


@contextlib.contextmanager
def daemon(log, *arguments):
    with Path(log).open("w") as file:
        process = subprocess.Popen([*map(str, arguments)], stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


@contextlib.contextmanager
def ssh_hosts(folder, names, variables):
    """Yields an ssh config in which each name leads to its own sshd, with its own home folder under `folder`."""
    sshd, keygen, _ = programs("sshd", "ssh-keygen", "ssh")
    if os.geteuid() == 0:
        if not is_real_root():
            pytest.skip("sshd cannot run as the root of a user namespace.")
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host-key", "user-key"):
        output_of(keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    client = ""
    with contextlib.ExitStack() as stack:
        for name in names:
            port = free_port()
            (folder / name).mkdir()
            environment = " ".join(f'"{key}={value}"' for key, value in {"HOME": folder / name, **variables}.items())
            (folder / f"{name}.conf").write_text(
                f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host-key\nPidFile none\nStrictModes no\n"
                f"AuthorizedKeysFile {folder}/user-key.pub\nPasswordAuthentication no\nSetEnv {environment}\n"
            )
            log = folder / f"{name}.log"
            stack.enter_context(daemon(log, sshd, "-D", "-e", "-f", folder / f"{name}.conf"))
            eventually(lambda log=log: "listening" in log.read_text(), 30)
            client += f"Host {name}\n  HostName 127.0.0.1\n  Port {port}\n"
        client += f"Host *\n  IdentityFile {folder}/user-key\n  UserKnownHostsFile {folder}/known-hosts\n"
        (folder / "config").write_text(client + "  StrictHostKeyChecking accept-new\n  LogLevel ERROR\n")
        yield folder / "config"


@contextlib.contextmanager
def slurm_cluster(monkeypatch):
    """Runs two nodes with one pretend GPU each. A job in `urgent` preempts the others, with 15 seconds' notice.

    In `graceful` the notice is the partition's GraceTime, and in `usual` it is KillWait.
    """
    munged, controller, node, _ = programs("munged", "slurmctld", "slurmd", "sbatch")
    if not is_real_root():
        pytest.skip("slurmd must run as root, outside a user namespace.")
    try:
        socket.getaddrinfo("127.0.0.1", 0, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    except socket.gaierror:
        pytest.skip("Slurm resolves no address while there is only 127.0.0.1. Run: ip address add 127.0.0.2/8 dev lo")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        user = pwd.getpwuid(os.geteuid()).pw_name
        nodes = ("127.0.0.1", "second")  # JAX takes the first node's name as the coordinator's address.
        lines = [
            f"ClusterName=test\nSlurmctldHost={socket.gethostname().partition('.')[0]}(127.0.0.1)",
            f"SlurmctldPort={free_port()}\nSlurmUser={user}\nAuthInfo=socket={folder}/munge,cred_expire=10",
            f"StateSaveLocation={folder}\nSlurmctldPidFile={folder}/controller.pid",
            f"SlurmdSpoolDir={folder}/%n\nSlurmdPidFile={folder}/%n.pid\nSlurmdParameters=config_overrides",
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\nMailProg=/bin/true\nMpiDefault=none",
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSelectType=select/cons_tres\nGresTypes=gpu",
            "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nKillWait=15\nReturnToService=2",
            "SchedulerParameters=sched_interval=2,batch_sched_delay=0",
            *(
                f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={free_port()} CPUs=8 RealMemory=65536 "
                "Gres=gpu:1"
                for name in nodes
            ),
            "PartitionName=usual Nodes=ALL Default=YES\nPartitionName=graceful Nodes=ALL GraceTime=15",
            "PartitionName=urgent Nodes=ALL PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(daemon("munged.log", munged, "--foreground", "--force", f"--socket={folder}/munge", *files))
        eventually((folder / "munge").exists, 30)
        stack.enter_context(daemon("slurmctld.log", controller, "-D"))
        for name in nodes:
            (folder / name).mkdir()
            stack.enter_context(daemon(f"slurmd-{name}.log", node, "-D", "-N", name))
        eventually(lambda: output_of("sinfo", "--noheader", "--partition=usual", "--format=%D %T") == "2 idle\n", 60)
        try:
            yield
        finally:
            output_of("scancel", "--me")
            eventually(lambda: not output_of("squeue", "--noheader"))


@contextlib.contextmanager
def kubernetes(folder):
    """Yields the kubeconfig of an API server that knows JobSet, with the real Job controller but no nodes."""
    etcd, server, manager, kubectl, openssl = programs(
        "etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"
    )
    if not (definition := os.environ.get("JOBSET_CRD")):
        pytest.skip("JOBSET_CRD does not name JobSet's definition, jobset.x-k8s.io_jobsets.yaml.")
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    output_of(openssl, "genrsa", "-out", folder / "key.pem", "2048")
    (folder / "tokens.csv").write_text("test-token,admin,admin,system:masters\n")
    config = folder / "kubeconfig"
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    settings = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
    }
    config.write_text(json.dumps(settings))
    store_flags = [f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    store_flags += [f"--listen-peer-urls={peer}", "--unsafe-no-fsync"]
    flags = [f"--etcd-servers={store}", f"--cert-dir={folder}", f"--secure-port={port}", "--bind-address=127.0.0.1"]
    flags += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--allow-privileged"]
    flags += [f"--token-auth-file={folder}/tokens.csv", "--service-account-issuer=test"]
    flags += [f"--service-account-{name}-file={folder}/key.pem" for name in ("key", "signing-key")]
    flags += ["--disable-admission-plugins=ServiceAccount"]
    controllers = ["--controllers=job,garbagecollector", "--leader-elect=false", "--secure-port=0"]
    client = [kubectl, f"--kubeconfig={config}", f"--cache-dir={folder}/cache"]
    with daemon(folder / "etcd.log", etcd, *store_flags), daemon(folder / "server.log", server, *flags):
        eventually(lambda: succeeds(*client, "get", "--raw=/readyz"), 120)
        output_of(*client, "create", f"--filename={definition}")
        eventually(lambda: succeeds(*client, "get", "jobsets"), 60)
        with daemon(folder / "manager.log", manager, f"--kubeconfig={config}", *controllers):
            yield config
