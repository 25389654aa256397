"""`python -m tests.support.docker_engine ARGUMENTS...` is `moerl` with a stand-in for Docker's client.

A container is its command, run on this machine in a session of its own, with only the environment that it was given.
The request to create it, as docker-py would send it, is written to the file ENGINE_RECORDS.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import docker
from docker.models.containers import _create_container_args

from moerl.cli import main


class Container:
    def __init__(self, image, command, remove, **options):
        request = _create_container_args({"image": image, "command": command, "version": "1.45", **options})
        Path(os.environ["ENGINE_RECORDS"]).write_text(json.dumps(request))
        (job_dir,) = (
            volume.removesuffix(":/nemo_run") for volume in options["volumes"] if volume.endswith(":/nemo_run")
        )
        environment = options["environment"] | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lasts as long as the container)
        self.process = subprocess.Popen(
            [*options["entrypoint"], *shlex.split(command.replace("/nemo_run/", f"{job_dir}/"))],
            env=environment | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            stdout=self._log,
            start_new_session=True,
        )
        self.status = "running"

    def logs(self, **options):
        with Path(self._log.name).open("rb") as stream:
            while (line := stream.readline()) or self.process.poll() is None:
                if line:
                    yield line
                else:
                    time.sleep(0.1)

    def remove(self, force):
        os.killpg(self.process.pid, signal.SIGKILL)


if __name__ == "__main__":
    client, containers = mock.MagicMock(), []
    client.info.return_value = {"SecurityOptions": ["name=seccomp,profile=builtin"]}
    client.containers.run = lambda *args, **options: containers.append(Container(*args, **options))
    client.containers.list = lambda **_: [container for container in containers if container.process.poll() is None]
    with mock.patch.object(docker, "from_env", return_value=client):
        main()
