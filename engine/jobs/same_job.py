"""Makes sure that every host has planned the same job. Hosts that differ would hang, or train on nonsense."""

from typing import Any

from jax.sharding import Mesh

from maxdeck import __version__
from maxdeck.engine.checkpoints.manager.tiers import local_checkpoints
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import differences
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.build import plan_job
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.resume import listed
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.folder import RunFolder

_MEASURED_CHOICES = ("dtype", "attention", "scan_layers", "remat_policy")  # From a host's speed or memory.


def plan_same_job(config: Config, run: RunFolder, mesh: Mesh) -> Job:
    local = local_checkpoints(run, config.checkpoint)
    job = plan_job(config, run, mesh, local)
    if hosts.count() == 1:
        return job
    first = hosts.from_first(_identity(job), topic="job")
    given = config.flat()
    changes = differences(first, _identity(job))
    if chosen := {name: first[name] for name in _MEASURED_CHOICES if name in changes and given[name] is None}:
        job = plan_job(config.updated(**chosen), run, mesh, local)
    for host, changed in hosts.exchange(
        listed(differences(first, _identity(job))) or None, topic="job differences"
    ).items():
        raise InputError(
            f"host{host} has another job than host0 ({changed}). Give every host the same command, files and version."
        )
    return job


def _identity(job: Job) -> dict[str, Any]:
    corpora = {"data": [shards for shards, _ in job.dataset.mixture], "held-out data": job.dataset.evaluated}
    return {
        **{name: value for name, value in job.config.flat().items() if name != "jax_cache_dir"},
        **{
            name: "; ".join(f"{len(x.first)} documents, fingerprint {x.fingerprint}" for x in data_sets)
            for name, data_sets in corpora.items()
        },
        **{f"content of {name}": digest for name, digest in job.input_digests().items()},
        "newest checkpoint": job.own_checkpoints.checkpoints[0].name if job.own_checkpoints else None,
        "maxdeck": __version__,
    }
