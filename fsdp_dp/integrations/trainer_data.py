"""The part of DPTrainer that reads the training data: its loader, its people and its lengths."""

import logging
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from fsdp_dp.integrations import model_losses, people, trainer_lengths
from fsdp_dp.integrations.trainer_arguments import PrivacyArguments
from fsdp_dp.privacy.sampling.epochs import refuse_stream


class DataTrainer(Trainer):
    """Gives the engine what it needs to draw the batches."""

    privacy: PrivacyArguments
    _accumulation_steps: int  # the user's `gradient_accumulation_steps`
    _lengths: Any  # that the user has given
    _user_ids: list[int | str] | None = None
    # The latest result of `_remove_unused_columns`, and the table that it was made from.
    _columns_removed: tuple[Any, Any] = None, None

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return args.per_device_train_batch_size * self._accumulation_steps * args.world_size

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the loader that `train` makes private. Its batch size is over all devices."""
        data, collator, args = self.train_dataset, self._training_collator(), self.args
        if data is None:
            raise ValueError("DPTrainer needs a train_dataset")
        refuse_stream(data)
        if hasattr(data, "column_names"):
            data = self._remove_unused_columns(data, description="Training")
        else:
            collator = self._get_collator_with_removed_columns(collator, description="Training")
        return DataLoader(
            data,
            self.get_total_train_batch_size(args),
            collate_fn=collator,
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
        )

    def set_initial_training_values(self, args: TrainingArguments, loader: DataLoader[Any]) -> Any:
        """Where people are drawn, an epoch goes through those."""
        if (column := self.privacy.user_column) is not None:
            # A subclass may have reordered the records, so train_dataset does not tell.
            result, source = self._columns_removed
            data = source if loader.dataset is result else loader.dataset
            self._user_ids = people.ids_in(data, column)
            everyone: Any = range(people.count(self._user_ids))
            loader = DataLoader(everyone, loader.batch_size, drop_last=loader.drop_last)
        return super().set_initial_training_values(args, loader)

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        self._columns_removed = super()._remove_unused_columns(dataset, description), dataset
        return self._columns_removed[0]

    def _training_collator(self) -> Any:
        return self.data_collator

    def _max_physical_batch_size(self) -> int | None:
        """Return how many a device gets at once, unless a budget of tokens decides that."""
        return None if self.privacy.max_physical_tokens else self.args.per_device_train_batch_size

    def _lengths_of(self, loader: DataLoader[Any]) -> Any:
        """Return the lengths to sort by, if there are any, and sorting can gain something."""
        if self._lengths is not None or not self.privacy.sort_by_length:
            return self._lengths
        lengths, failure = self._read_lengths(loader)
        fix = "give DPTrainer lengths=, each record's number of tokens"
        if self.privacy.max_physical_tokens:
            if lengths is None:
                why = failure or "the batches hold no input_ids"
                raise ValueError(
                    f"max_physical_tokens needs the records' lengths, but {why}; {fix}"
                )
            return lengths
        if failure and self.is_world_process_zero():
            message = f"The records are not sorted by length, as {failure}. To pad less, {fix}."
            logging.getLogger("fsdp_dp").warning(message)
        return None if lengths is None or lengths.min() == lengths.max() else lengths

    def _read_lengths(self, loader: DataLoader[Any]) -> trainer_lengths.Reading:
        fields = ["input_ids"]
        if model_losses.is_encoder_decoder(self.model):
            fields += ["decoder_input_ids", "labels"]
        return trainer_lengths.read(loader.dataset, loader.collate_fn, fields)
