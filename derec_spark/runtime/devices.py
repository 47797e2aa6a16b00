"""Requests GPUs from Spark, and selects the assigned device inside a task."""

import logging
import os
from dataclasses import dataclass

from pyspark import TaskContext
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

from derec_spark.config.sections import DeviceConfig
from derec_spark.runtime.session import get_spark_setting

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceAllocation:
    """The resources of the tasks that run a model. It is pickled and sent to those tasks."""

    gpu_fraction: float = 0.0
    """The fraction of a GPU that each task requests."""
    cpu_count: int = 1
    use_assigned_gpu: bool = False
    use_any_gpu: bool = False
    """True in local mode, where Spark assigns no GPUs and tasks use those of the host."""

    @staticmethod
    def from_session(spark: SparkSession, config: DeviceConfig) -> "DeviceAllocation":
        if config.device == "cpu":
            return DeviceAllocation()
        if get_spark_setting(spark, "spark.master").partition("[")[0] == "local":
            return DeviceAllocation(use_any_gpu=True)
        if not get_spark_setting(spark, "spark.executor.resource.gpu.amount"):
            logger.info("No resource profile: the executors have no GPUs.")
        elif get_spark_setting(spark, "spark.task.resource.gpu.amount"):
            logger.info("No resource profile: spark.task.resource.gpu.amount already assigns a GPU to every task.")
        else:
            cpu_count = int(get_spark_setting(spark, "spark.task.cpus") or 1)
            return DeviceAllocation(1 / config.tasks_per_gpu, cpu_count, use_assigned_gpu=True)
        return DeviceAllocation(use_assigned_gpu=True)

    def build_resource_profile(self) -> ResourceProfile | None:
        """Return the profile for `mapInArrow`, so that only that stage reserves a GPU, or None if none is needed."""
        if not self.gpu_fraction:
            return None
        requests = TaskResourceRequests().cpus(self.cpu_count).resource("gpu", self.gpu_fraction)
        return ResourceProfileBuilder().require(requests).build

    def acquire_device(self) -> str:
        """Configure torch in the current task, and return the name of the device to use."""
        import torch
        from threadpoolctl import threadpool_limits

        # The rounding of multithreaded sums depends on the thread count, so one thread keeps results reproducible.
        torch.set_num_threads(1)
        threadpool_limits(1)
        address = get_assigned_gpu() if self.use_assigned_gpu else None
        if address is not None and not os.environ.get("SPARK_REUSE_WORKER"):
            # A worker that is not reused can hide the other GPUs from libraries that use every visible device.
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible_devices.split(",")[int(address)] if visible_devices else address
            )
            address = "0"
        if (address is None and not self.use_any_gpu) or not torch.cuda.is_available():
            return "cpu"
        context = TaskContext.get()
        index = int(address) if address else (context.partitionId() if context else 0) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return f"cuda:{index}"


def get_assigned_gpu() -> str | None:
    context = TaskContext.get()
    gpu = context.resources().get("gpu") if context else None
    return gpu.addresses[0] if gpu else None
