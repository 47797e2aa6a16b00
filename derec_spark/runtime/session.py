"""Provides the SparkSession: the platform's or the caller's if one exists, otherwise an embedded local one."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyspark
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from derec_spark.runtime import daemon
from simpro_spark.errors import InputError

# Set by spark-submit, by a Spark Connect client's environment, and by Databricks.
_PLATFORM_VARIABLES = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION")
_JAVA_INSTALL_HINT = "`sudo apt install default-jre-headless` or `brew install openjdk@17`"
_MODEL_MODULES = (
    "derec_spark.synthesizers.model",
    "torch._dynamo",  # Creating an optimizer imports it.
    "derec_spark.synthesizers.joint.synthesizer",
    "simpro_spark.privacy.search",
)

DELTA_SETTINGS = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
# These are most of Delta's download size. Spark bundles the first two, and an embedded session has no Unity Catalog.
_EXCLUDED_DELTA_DEPENDENCIES = (
    "org.apache.hadoop:hadoop-client-runtime",
    "org.apache.parquet:parquet-hadoop",
    "io.unitycatalog:unitycatalog-client",
    "io.unitycatalog:unitycatalog-hadoop",
)


@dataclass(frozen=True, kw_only=True)
class SessionRequirements:
    delta: bool = False
    trains_models: bool = False
    is_small: bool = False


@contextmanager
def open_session(requirements: SessionRequirements) -> Iterator[SparkSession]:
    """Yield the existing session unchanged, or start an embedded one for `requirements` and stop it on exit."""
    if any(variable in os.environ for variable in _PLATFORM_VARIABLES):
        yield SparkSession.builder.getOrCreate()
    elif active_session := SparkSession.getActiveSession():
        yield active_session
    else:
        with _open_embedded_session(requirements) as spark:
            yield spark


@contextmanager
def _open_embedded_session(requirements: SessionRequirements) -> Iterator[SparkSession]:
    preload = ["derec_spark.runtime.sampling", *(_MODEL_MODULES if requirements.trains_models else ())]
    spark = start_embedded_session(delta=requirements.delta, small=requirements.is_small, preload=preload)
    try:
        yield spark
    finally:
        spark.stop()


def start_embedded_session(
    *,
    delta: bool,
    small: bool,
    preload: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
) -> SparkSession:
    """Start Spark in local mode on all available cores.

    `delta` adds Delta Lake. `small` trades throughput for startup time. `preload` lists modules to import once for all
    Python workers. `settings` overrides the default Spark configuration.
    """
    _require_java()
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ["SPARK_LAUNCHER_OPTS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    os.environ[daemon.PRELOAD_VARIABLE] = " ".join(preload)

    java_options = " ".join(f'"{option}"' for option in _build_java_options(small))
    default_settings = _build_spark_settings(small, delta) | {"spark.driver.extraJavaOptions": java_options}
    builder = SparkSession.builder.config(map={**default_settings, **(settings or {})})
    if delta:
        from delta import configure_spark_with_delta_pip

        builder = configure_spark_with_delta_pip(builder).config(
            "spark.jars.excludes", ",".join(_EXCLUDED_DELTA_DEPENDENCIES)
        )
    return _create_session(builder)


def get_spark_setting(spark: SparkSession, key: str) -> str:
    """Return the value of `key`, or "" if it is unset or inaccessible, as most are on serverless compute."""
    try:
        return spark.conf.get(key, None) or ""
    except PySparkException:
        return ""


def _create_session(builder: SparkSession.Builder) -> SparkSession:
    """Start the session with the output of the JVM and its workers redirected to an anonymous temporary file.

    Ivy's dependency report would clutter the console, and stack traces can quote data.
    """
    with tempfile.TemporaryFile() as output_file:
        try:
            with _redirect_output(output_file.fileno()), _restrict_umask():
                return builder.getOrCreate()
        except PySparkRuntimeError:
            output_file.seek(0)
            java_output = output_file.read().decode(errors="replace")
        except Py4JJavaError as error:  # The JVM runs, but the SparkContext's constructor failed.
            java_output = error.java_exception.toString()
    if "unresolved dependency" in java_output:
        raise InputError(
            "Delta's jars could not be fetched from Maven Central. Run once with network access, set "
            "DEFAULT_ARTIFACT_REPOSITORY to a mirror, or use --format parquet."
        )
    lines = [line.strip() for line in java_output.splitlines() if line.strip() and not line.startswith("\tat ")]
    raise InputError(
        f"Spark {pyspark.__version__} did not start. It needs Java 17 or 21, or from Spark 4.2 also Java 25: "
        f"{_JAVA_INSTALL_HINT}. Java output: {' '.join(lines[-3:])}"
    )


@contextmanager
def _redirect_output(target_fd: int) -> Iterator[None]:
    """Redirect stdout and stderr to `target_fd` in the block. Child processes started there keep the redirection."""
    sys.stdout.flush()
    saved_fds = {} if os.environ.get("DEREC_DEBUG") else {stream_fd: os.dup(stream_fd) for stream_fd in (1, 2)}
    try:
        for stream_fd in saved_fds:
            os.dup2(target_fd, stream_fd)
        yield
    finally:
        for stream_fd, saved_fd in saved_fds.items():
            os.dup2(saved_fd, stream_fd)
            os.close(saved_fd)


@contextmanager
def _restrict_umask() -> Iterator[None]:
    """Make processes started in the block create owner-only files. Spark's shuffle and spill files hold real rows."""
    previous_umask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous_umask)


def _require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=str(Path(home, "bin")) if home else None):
        raise InputError(
            f"Java 17 or newer is needed: {_JAVA_INSTALL_HINT}" + (", and JAVA_HOME must point to it." if home else ".")
        )


def _build_java_options(small: bool) -> list[str]:
    log_config_uri = Path(__file__).with_name("log4j2.properties").as_uri()
    # A short run ends before the C2 JIT compiler recovers its compilation cost.
    fast_start_options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms1g", "-XX:ReservedCodeCacheSize=256m"]
    return [
        f"-Dlog4j2.configurationFile={log_config_uri}",
        "-XX:MetaspaceSize=512m",
        *(fast_start_options if small else ["-XX:+UseParallelGC"]),
    ]


def _build_spark_settings(small: bool, delta: bool) -> dict[str, str]:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30
    settings = {
        "spark.master": f"local[{core_count}]",
        "spark.app.name": "derec",
        "spark.driver.memory": f"{max(2, min(2 * core_count, memory_gb // 3))}g",
        "spark.ui.enabled": "false",
        # Other readers interpret the default, INT96, as naive nanoseconds, which overflow outside 1677 to 2262.
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.daemon.module": daemon.__name__,
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.shuffle.partitions": str(core_count if small else 16 * core_count),
    }
    if small:
        # On small inputs, adaptive replanning and whole-stage code generation cost more time than they save.
        settings |= {"spark.sql.adaptive.enabled": "false", "spark.sql.codegen.wholeStage": "false"}
    if delta:
        settings |= DELTA_SETTINGS | {
            "spark.databricks.delta.snapshotPartitions": "1",
            # VACUUM lists a table's directory with this many tasks. The default is 10,000.
            "spark.sql.sources.parallelPartitionDiscovery.parallelism": str(core_count),
            # The optional checksum file of a table that is written once costs a third of a small write.
            "spark.databricks.delta.writeChecksumFile.enabled": "false",
        }
    return settings
