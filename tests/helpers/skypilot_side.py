"""Stands in for the `sky` program, and runs in SkyPilot's own environment.

It parses each command line with SkyPilot's parser, and a task with its loader and checks. It then records the task
instead of submitting it, and answers `jobs queue` from SkyPilot's own type of record.
"""

import json
import sys
from pathlib import Path

import sky
from sky.client.cli import command
from sky.schemas.api.responses import ManagedJobRecord

SUBMITTED = Path("submitted.json")
group, action, *words = sys.argv[1:]
given = command.cli.commands[group].commands[action].make_context(action, words).params
if action == "launch":
    overrides = {name: given[name] for name in ("workdir", "env", "secret", "disk_size")}
    task = command._make_task_or_dag_from_entrypoint_with_overrides(given["entrypoint"], **overrides)
    task = task.tasks[0] if isinstance(task, sky.Dag) else task
    task.validate_name()
    task.validate_run()
    task.expand_and_validate_workdir()
    (resources,) = task.resources
    facts = {
        "name": task.name,
        "nodes": task.num_nodes,
        "accelerators": resources.accelerators,
        "arguments": resources.accelerator_args,
        "cloud": resources.cloud and str(resources.cloud),
        "spot": resources.use_spot,
        "recovery": resources.job_recovery,
        "secrets": {name: value.get_secret_value() for name, value in task.secrets.items()},
        "files": [path.name for path in Path(task.workdir).iterdir()],
        "status": "RUNNING",
    }
    SUBMITTED.write_text(json.dumps(facts))
elif action == "queue":
    jobs = [json.loads(SUBMITTED.read_text())] if SUBMITTED.exists() else []
    records = [ManagedJobRecord(job_id=7, job_name=job["name"], status=job["status"]) for job in jobs]
    print(json.dumps([record.model_dump(mode="json") for record in records], indent=2))
elif action == "logs":
    assert given["job_id"] == 7 and not given["follow"]
    print("\x1b[36m(head, rank=0, pid=12)\x1b[0m step 0  loss 5.6")
elif action == "cancel":
    job = json.loads(SUBMITTED.read_text())
    assert given["name"] == job["name"] and given["yes"]
    SUBMITTED.write_text(json.dumps(job | {"status": "CANCELLED"}))
