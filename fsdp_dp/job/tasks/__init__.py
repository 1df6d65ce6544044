"""What a job can learn. A task joins a model to the records, and says how it is scored."""

from fsdp_dp.job.records import Records
from fsdp_dp.job.schema import Config
from fsdp_dp.job.tasks.causal import CausalLanguageModelling
from fsdp_dp.job.tasks.images import ImageClassification
from fsdp_dp.job.tasks.task import Task


def load_task(config: Config, records: Records) -> Task:
    if config.task == "image_classification":
        return ImageClassification(config, records)
    return CausalLanguageModelling(config, records)
