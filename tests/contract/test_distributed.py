import json
import os
import socket
import subprocess
import sys

import jax
import pytest
from numpy.testing import assert_allclose

from tests.contract import distributed_training


@pytest.mark.slow
def test_two_processes_train_like_one(pytestconfig):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", distributed_training.__name__, str(rank), str(port)],
            cwd=pytestconfig.rootpath,
            env=direct,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        expected = distributed_training.train(jax.devices()[:1])
        for process in processes:
            output = process.communicate(timeout=180)[0]
            assert process.returncode == 0
            assert_allclose(json.loads(output.splitlines()[-1]), expected, 1e-5)
    finally:
        for process in processes:
            process.kill()
