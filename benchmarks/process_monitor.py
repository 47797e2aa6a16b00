"""Runs a command, and measures the time and memory of its process tree."""

import contextlib
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

POLL_INTERVAL_SECONDS = 0.25
POLLS_PER_MEMORY_SAMPLE = 8
"""Memory is sampled less often because reading a proportional set size (PSS) takes milliseconds of CPU time."""


@dataclass
class ProcessMeasurement:
    seconds: float = 0.0
    cpu_seconds: Counter = field(default_factory=Counter)
    """The CPU time by process role: "driver", "jvm" or "workers"."""
    peak_gb: Counter = field(default_factory=Counter)
    """The peak PSS by role, and the peak of their sum under "all". PSS counts a shared page once."""
    output: str = ""


def measure_command(command, environment=None):
    """Run `command` in `environment`, and return its ProcessMeasurement. Raise CalledProcessError if it fails."""
    measurement, cpu_seconds_by_pid, start_time = ProcessMeasurement(), {}, time.monotonic()
    with tempfile.TemporaryFile("w+") as output_file:
        root_process = psutil.Popen(list(map(str, command)), stdout=output_file, stderr=output_file, env=environment)
        for poll_index in range(1 << 30):
            is_memory_sample = poll_index % POLLS_PER_MEMORY_SAMPLE == 0
            _poll_processes(root_process, cpu_seconds_by_pid, measurement.peak_gb if is_memory_sample else None)
            with contextlib.suppress(psutil.TimeoutExpired):
                exit_code = root_process.wait(POLL_INTERVAL_SECONDS)
                break
        measurement.seconds = time.monotonic() - start_time
        output_file.seek(0)
        measurement.output = output_file.read()
    if exit_code:
        print(measurement.output[-3000:])
        raise subprocess.CalledProcessError(exit_code, command)
    for role, seconds in cpu_seconds_by_pid.values():
        measurement.cpu_seconds[role] += seconds
    return measurement


def _poll_processes(root_process, cpu_seconds_by_pid, peak_gb):
    memory_gb = Counter()
    with contextlib.suppress(psutil.Error):
        for process in [root_process, *root_process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error), process.oneshot():
                if not process.cmdline():  # The process is exiting.
                    continue
                role = _get_process_role(process)
                cpu_seconds_by_pid[process.pid] = role, sum(process.cpu_times()[:2])
                if peak_gb is not None:
                    memory_gb[role] += process.memory_full_info().pss / 1e9
    if peak_gb is not None:
        peak_gb |= memory_gb + Counter(all=memory_gb.total())


def _get_process_role(process):
    """Classify `process` as the JVM, a Python worker or the Python driver."""
    if process.name() == "java":
        return "jvm"
    return "workers" if any("daemon" in argument for argument in process.cmdline()) else "driver"
