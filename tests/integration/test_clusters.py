"""Start separate Spark processes on loopback. Each deployment mode must reproduce the rows of the reference run."""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

import psutil
import pyspark
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
SPARK_HOME = Path(pyspark.__file__).parent
FAST_START_JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts a process. Teardown kills each such process and its descendants."""
    environment = os.environ | {
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "JAVA_TOOL_OPTIONS": FAST_START_JAVA_OPTIONS,
    }
    processes = []

    def launch_process(*command):
        with (log_path := tmp_path / f"process{len(processes)}.log").open("wb") as file:
            process = psutil.Popen(list(map(str, command)), cwd=tmp_path, env=environment, stdout=file, stderr=file)
        process.read_output = log_path.read_text
        processes.append(process)
        return process

    yield launch_process
    for process in reversed(processes):
        kill_process_tree(process)


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for target in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                target.kill()
        process.wait(60)


def list_executors(worker):
    """Return the Java child processes of `worker`. Its launch script can also leave a zombie shell as a child."""
    return [child for child in worker.children() if child.name() == "java"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.read_output()[-4000:]
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def list_staged_models(output_directory):
    return list(output_directory.glob("_derec_staging/models/*.safetensors"))


def build_conf_arguments(values):
    return [part for key, value in values.items() for part in ("--conf", f"spark.{key}={value}")]


def test_standalone_cluster_assigns_gpus_and_recovers_from_executor_loss(reference_run, start_process, tmp_path):
    port, output_directory = find_free_port(), tmp_path / "out"
    master_url, spark_class = f"spark://127.0.0.1:{port}", [SPARK_HOME / "bin/spark-class"]
    master = start_process(
        *spark_class, "org.apache.spark.deploy.master.Master", "-h", "127.0.0.1", "-p", port, "--webui-port", 0
    )
    wait_until(lambda: is_listening(port), master)
    workers = []
    for gpu in "01":
        script = tmp_path / f"gpu{gpu}.sh"
        script.write_text(f"""#!/bin/sh\necho '{{"name": "gpu", "addresses": ["{gpu}"]}}'\n""")
        script.chmod(0o755)
        (conf := tmp_path / f"gpu{gpu}.conf").write_text(
            f"spark.worker.resource.gpu.amount 1\nspark.worker.resource.gpu.discoveryScript {script}"
        )
        options = ["-c", 1, "-m", "1g", "--webui-port", 0, "-d", tmp_path / f"work{gpu}", "--properties-file", conf]
        workers.append(start_process(*spark_class, "org.apache.spark.deploy.worker.Worker", *options, master_url))

    conf = build_conf_arguments({"executor.resource.gpu.amount": 1, "ui.enabled": "false", "sql.shuffle.partitions": 3})
    job = start_process(
        SPARK_HOME / "bin/spark-submit",
        "--master",
        master_url,
        *conf,
        REPOSITORY_ROOT / "jobs/synthesize.py",
        *reference_run.build_arguments(output_directory),
    )
    wait_until(lambda: len(list_staged_models(output_directory)) >= 2 and list_executors(workers[0]), job)
    kill_process_tree(list_executors(workers[0])[0])

    assert job.wait(600) == 0, job.read_output()[-4000:]
    assert "Lost executor" in job.read_output()
    reference_run.assert_same_rows(output_directory / "synthetic")
    assert {model["gpu"] for model in reference_run.read_metadata(output_directory)["models"]} <= {"0", "1"}


def test_api_runs_on_spark_connect_without_caching(reference_run, start_process, tmp_path):
    port = find_free_port()
    conf = {"connect.grpc.binding.address": "127.0.0.1", "connect.grpc.binding.port": port, "ui.enabled": "false"}
    service = "org.apache.spark.sql.connect.service.SparkConnectServer"
    server = start_process(
        SPARK_HOME / "bin/spark-submit",
        "--master",
        "local[2]",
        *build_conf_arguments(conf),
        "--class",
        service,
        "spark-internal",
    )
    wait_until(lambda: is_listening(port), server)
    client = start_process(
        sys.executable, Path(__file__).with_name("spark_connect_client.py"), port, reference_run.directory, tmp_path
    )
    assert client.wait(600) == 0, client.read_output()[-4000:]
    reference_run.assert_same_rows(tmp_path / "synthetic")


def test_run_resumes_without_retraining_after_driver_is_killed(reference_run, run_cli, start_process, tmp_path):
    arguments = ["synthesize", *reference_run.build_arguments(output_directory := tmp_path / "out")]
    driver = start_process(sys.executable, "-m", "derec_spark", *arguments)
    wait_until(lambda: len(list_staged_models(output_directory)) >= 3, driver)
    assert run_cli(*arguments) == (
        2,
        f"derec: Another run is writing to {output_directory}. Wait for it, or choose another --out.\n",
    )
    kill_process_tree(driver)
    staged_count = len(list_staged_models(output_directory))
    assert [path.name for path in output_directory.iterdir()] == ["_derec_staging"]

    assert run_cli(*arguments)[0] == 0
    assert sum(model["resumed"] for model in reference_run.read_metadata(output_directory)["models"]) == staged_count
    reference_run.assert_same_rows(output_directory / "synthetic")
