"""The feed on a simulated accelerator: a second logical CPU, asked for before TensorFlow starts."""

import subprocess
import sys
from pathlib import Path


def test_the_cases_on_a_second_device():
    cases = Path(__file__).with_name("device_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
