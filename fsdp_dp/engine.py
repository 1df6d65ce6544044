"""PrivacyEngine: wires the parts together.

One step goes: `privacy.sampling.loader` draws a batch; `clipping.hooks` records the forward;
`clipping.clipper` runs the backward and clips; `parallel.accumulator` sums over micro-batches and
ranks; `mechanism` adds `privacy.noise` and has `privacy.accounting` charge the step; `optimizer`
calls the user's optimizer.
"""

import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp import check, missing, preparation
from fsdp_dp.checkpoint import contents
from fsdp_dp.checkpoint.progress import Progress
from fsdp_dp.clipping.forward.axes import Axes
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.options import Bounds, choose_style
from fsdp_dp.compat import stock_ddp
from fsdp_dp.compat.accountant import Accountant
from fsdp_dp.compat.module import Hooks, with_opacus_attributes
from fsdp_dp.compat.validator import ModuleValidator
from fsdp_dp.criterion import PrivateCriterion, criterion_to_return
from fsdp_dp.explain import describe
from fsdp_dp.mechanism import Mechanism, mechanism_of
from fsdp_dp.non_private import non_private
from fsdp_dp.optimizer import PrivateOptimizer, adopt_account, check_optimizer, mechanism_behind
from fsdp_dp.parallel.ranks import require_agreement
from fsdp_dp.precision.models import adopt, set_up_whole, setting_for, setting_of
from fsdp_dp.privacy.accounting import accountants, record, rounding
from fsdp_dp.privacy.accounting.account import SEEDED, UNKNOWN_BATCHES, Account
from fsdp_dp.privacy.accounting.budget import Budget
from fsdp_dp.privacy.accounting.ledger import Ledger
from fsdp_dp.privacy.keys import EngineKey
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.reseed import reseed_generators
from fsdp_dp.privacy.sampling.lengths import read_lengths
from fsdp_dp.privacy.sampling.loader import PrivateLoader
from fsdp_dp.privacy.sampling.samplers import FixedSampler, PoissonSampler


class PrivacyEngine:
    """Makes training differentially private, and keeps the account of what it has spent.

    Args:
        accountant: "prv" for a tight numerical bound, "rdp" for the looser Rényi bound, or "gdp"
            for an approximation that is no bound.
        secure_mode: Take the key for noise and sampling from the operating system, and have
            `make_private` seed the default generators of torch, NumPy and Python from it. Use this
            for any model that is to be released.
        seed: Derive the key from this number, for experiments. With neither this nor
            `secure_mode`, it is drawn from rank 0's default torch generator.
        max_epsilon: A hard budget. In place of the step that would take ε at `delta` past it,
            `optimizer.step()` raises `BudgetExhaustedError` on every rank.
        delta: The budget's δ.
    """

    def __init__(
        self,
        *,
        accountant: str = "prv",
        secure_mode: bool = False,
        seed: int | None = None,
        max_epsilon: float | None = None,
        delta: float | None = None,
    ) -> None:
        self._accountant = check.choice("accountant", accountant, accountants.ACCOUNTANTS)
        self._key = EngineKey(secure_mode, seed)
        self._account = Account(Budget.of(max_epsilon, delta, accountant))
        if not secure_mode:
            self._account.caveats.add(SEEDED)
        self._warned_of_seed = False
        self._latest: tuple[weakref.ref[Mechanism], str] | None = None
        self._mechanisms: list[weakref.ref[Mechanism]] = []  # in the same order on all ranks
        # From checkpoints that were loaded into modules before they were made private.
        self._loaded: weakref.WeakKeyDictionary[nn.Module, Progress] = weakref.WeakKeyDictionary()

    get_compatible_module = ModuleValidator.fix_and_validate  # Opacus' name for it

    @property
    def accountant(self) -> Accountant:
        """The account, with the methods of Opacus' accountants that read, save and load.

        It can be pickled. Assigning one loads its steps, and it then counts this engine's too.
        """
        return Accountant(self._account, self._accountant, self.get_epsilon)

    @accountant.setter
    def accountant(self, other: Any) -> None:
        self.accountant.take_over(other)

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: Bounds,
        criterion: Callable[..., Tensor] | None = None,
        poisson_sampling: bool = True,
        sample_rate: float | None = None,
        max_physical_batch_size: int | None = None,
        lengths: Any = None,
        max_physical_tokens: int | None = None,
        user_ids: Any = None,
        max_records_per_user: int | None = None,
        loss_reduction: str = "mean",
        grad_sample_mode: str | None = None,
        noise_generator: torch.Generator | None = None,
        batch_first: bool = True,
        wrap_model: bool = True,
        precision: Any = None,
        clipping: str = "flat",
        clipping_memory: float | str | None = None,
        target_unclipped_quantile: float | None = None,
        clipbound_learning_rate: float | None = None,
        min_clipbound: float | None = None,
        max_clipbound: float | None = None,
        unclipped_num_std: float | None = None,
        check_loop: bool = True,
        bands: int = 1,
        steps: int | None = None,
        **unknown: Any,
    ) -> tuple[Any, ...]:
        """Return (module, optimizer, criterion, data_loader) for private training.

        All ranks call this together, with the same settings and the same data set.

        Args:
            module: The result of `FSDP2Wrapper`, `fully_shard`, `DPDDP` or torch's DDP, or a
                plain module on one process. It is hooked in place.
            optimizer: Any optimizer over the module's parameters that needs no closure.
            data_loader: Its `batch_size` is per rank with a `DistributedSampler`, else global.
            noise_multiplier: The noise's standard deviation, in units of `max_grad_norm`.
            max_grad_norm: The bound on each example's gradient, over all parameters together. For
                "per_layer" it may be a list, with one bound per trainable parameter, and for
                "per_group" it is a dict from name patterns to bounds.
            criterion: A `torch.nn` loss, or a function that returns one loss per example.
            poisson_sampling: Draw each example independently for each step. With False the
                loader's own batches are used, and ε claims no amplification.
            sample_rate: Each example's chance to be in a draw, in place of the loader's batch size
                over the data's length.
            max_physical_batch_size: The most examples that a rank gets at once. Larger draws come
                as several batches, and `optimizer.step()` updates after the last.
            lengths: Each example's number of tokens, the same on all ranks. A draw is then dealt to
                the ranks by tokens, and cut into batches of like lengths, which need little
                padding. The update is the same.
            max_physical_tokens: With `lengths`, the most tokens that a rank gets at once, counting
                each example as long as its batch's longest. An example beyond that comes alone.
            user_ids: Each example's owner, an integer or a string. The unit of privacy is then the
                person: the batch size counts people, and each one's mean gradient is clipped.
            max_records_per_user: With `user_ids`, the most examples of a person in a draw. They are
                chosen anew each time.
            loss_reduction: Whether the loss is the "mean" or the "sum" over the batch. The noised
                sum is divided by the expected global batch size for "mean" only.
            grad_sample_mode: Sets only what is returned, as in Opacus: "ghost" and "ghost_fsdp"
                return a criterion (cross entropy unless given); "hooks", "functorch" and "ew" do
                not. By default one is returned if one is given.
            noise_generator: Derive the key from this generator, for experiments.
            batch_first: False for a model whose arguments hold the examples second.
            wrap_model: With False, return an object whose `cleanup()` takes the hooks off again in
                place of the module, as Opacus does.
            precision: A dtype, its name, or a dict of the keys in docs/precision.md, for a module
                that did not get one from its wrapper.
            clipping: "flat", "per_block", "per_layer", "per_group", "automatic" or "adaptive".
            clipping_memory: Under activation checkpointing, what a rank may keep of its blocks'
                per-example gradients: bytes, or a size such as "20GiB". Blocks that do not fit
                take a second pass. The default adds little to the step's peak.
            target_unclipped_quantile: The share of examples to leave unclipped; 0.5 by default.
                This and the next four are for "adaptive".
            clipbound_learning_rate: How fast the bound's logarithm follows; 0.2 by default.
            min_clipbound: The lowest bound.
            max_clipbound: The highest bound.
            unclipped_num_std: The noise on the count of unclipped examples. By default it is a
                twentieth of the batch size, and at least twice the noise multiplier.
            check_loop: With False, trust the collate function, the loop and the loss to keep the
                examples apart. The privacy record then says that ε was not checked.
            bands: Above 1, correlate the noise of so many steps in a row, and draw from as many
                groups in turn. Each rank keeps its slices of the last `bands` − 1 noises.
            steps: With `bands`, the length of training, for which the correlation is optimized.
        """
        missing.refuse_keywords("make_private", unknown)
        axes, wrapper = Axes(check.flag("batch_first", batch_first)), module
        if user_ids is not None and not batch_first:
            raise ValueError("user_ids needs the examples first; drop batch_first=False")
        check.flag("wrap_model", wrap_model)
        module = stock_ddp.model_in(module)
        if max_physical_batch_size is not None:
            max_physical_batch_size = check.count(
                "max_physical_batch_size", max_physical_batch_size
            )
        criterion = criterion_to_return(criterion, grad_sample_mode)
        check.flag("check_loop", check_loop)
        layout = preparation.prepare_model(module)
        ranks, account = layout.ranks, self._account

        data_loader, epochs = preparation.read_sampling(
            data_loader,
            ranks,
            poisson=poisson_sampling,
            rate=sample_rate,
            user_ids=user_ids,
            max_records_per_user=max_records_per_user,
            bands=bands,
        )
        coefficients = preparation.noise_coefficients(epochs.bands, steps, ranks)
        records = len(cast(Sized, data_loader.dataset))
        lengths = read_lengths(lengths, max_physical_tokens, records, poisson_sampling)
        ledger = Ledger(epochs, account, ranks.size, max_physical_batch_size, lengths, check_loop)

        if isinstance(optimizer, PrivateOptimizer):
            optimizer = optimizer.original_optimizer
        check_optimizer(optimizer, layout)
        adopt_account(optimizer.param_groups, account)
        preparation.require_earlier_steps(module, account)
        setting = setting_for(module, precision, layout.sharded)
        preparation.refuse_unusable_optimizer(optimizer, layout, setting)

        adaptive = {
            "target_unclipped_quantile": target_unclipped_quantile,
            "clipbound_learning_rate": clipbound_learning_rate,
            "min_clipbound": min_clipbound,
            "max_clipbound": max_clipbound,
            "unclipped_num_std": unclipped_num_std,
        }
        style = choose_style(module, clipping, max_grad_norm, adaptive, clipping_memory)
        plan = Plan(
            noise_multiplier=check.non_negative("noise_multiplier", noise_multiplier),
            max_grad_norm=style.bound,
            sample_rate=epochs.sample_rate,
            batch_size=epochs.batch_size,
            loss_reduction=check.choice("loss_reduction", loss_reduction, ("mean", "sum")),
            adaptive=clipping == "adaptive",
            coefficients=coefficients,
            unclipped_num_std=unclipped_num_std,
        )
        agreed = preparation.settings_to_agree_on(
            layout, data_loader.dataset, plan, style, setting, ledger
        )
        agreed |= {"secure_mode": self._key.secure, "the accountant": self._accountant}
        require_agreement(ranks, agreed)
        caveats = rounding.caveats(setting, ranks.size)
        if account.budget is not None:
            rounding.refuse_unaccepted(caveats)
        key = self._key.agree(ranks, noise_generator)
        account.engine = self._key.name

        if setting is not setting_of(module) and precision is not None:
            if layout.sharded:
                adopt(module, setting)
            else:
                set_up_whole(module, setting)
            setting = setting_of(module) or setting
            if optimizer.state:  # which then takes the parameters' new dtype
                optimizer.load_state_dict(optimizer.state_dict())
        account.caveats.update(caveats)
        rounding.warn_of_unaccepted(caveats)

        if (earlier := mechanism_of(module)) is not None:
            layout.share_parameters_missing_from(earlier.layout)
        recorder, noise_key = ForwardRecorder(module, layout, axes), key.derive("noise")
        mechanism = Mechanism(recorder, plan, style, setting, ledger, noise_key, criterion is None)
        stock_ddp.set_reducing(wrapper, False)
        if self._key.secure:
            reseed_generators(key.derive(f"generators after {account.steps} steps"), ranks)
        if (progress := self._loaded.pop(module, None)) is not None:
            progress.resume(mechanism, self._key.for_generators())
        self._latest = (weakref.ref(mechanism), clipping)
        self._mechanisms.append(weakref.ref(mechanism))

        private = PrivateOptimizer(optimizer, mechanism)
        draws = PoissonSampler(key.derive("sampling"), account, epochs, ranks, lengths)
        sampler = draws if poisson_sampling else FixedSampler(data_loader)
        workers = key.derive(f"workers of rank {ranks.index}")
        loader = PrivateLoader(data_loader, sampler, ledger, workers)
        first = with_opacus_attributes(wrapper) if wrap_model else Hooks(wrapper)
        if criterion is None:
            return first, private, loader
        return first, private, PrivateCriterion(criterion, mechanism.hooks, loss_reduction), loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        data_loader: DataLoader[Any],
        target_epsilon: float,
        target_delta: float,
        epochs: int | None = None,
        steps: int | None = None,
        poisson_sampling: bool = True,
        sample_rate: float | None = None,
        **arguments: Any,
    ) -> tuple[Any, ...]:
        """Like `make_private`, with the noise multiplier chosen to meet a privacy target.

        After `epochs` passes over the loader, or else `steps` optimizer steps, the engine's total ε
        at `target_delta` is at most `target_epsilon`. `optimizer.noise_multiplier` shows the
        choice. If those steps cost more than planned, `optimizer.step()` raises
        `BudgetExhaustedError` in place of the one that would pass the target. The other arguments
        are those of `make_private`.
        """
        target = check.positive("target_epsilon", target_epsilon)
        delta = check.probability("target_delta", target_delta)
        if (epochs is None) == (steps is None):
            raise ValueError("give the length of training as either epochs or steps")
        known = inspect.signature(self.make_private).parameters  # checked before the slow search
        missing.refuse_keywords("make_private_with_epsilon", arguments.keys() - known.keys())
        if "noise_multiplier" in arguments:
            raise TypeError(
                "make_private_with_epsilon chooses noise_multiplier; drop that argument"
            )
        inner = stock_ddp.model_in(module)
        layout = preparation.prepare_model(inner)
        _, epoch = preparation.read_sampling(
            data_loader,
            layout.ranks,
            poisson=poisson_sampling,
            rate=sample_rate,
            user_ids=arguments.get("user_ids"),
            max_records_per_user=arguments.get("max_records_per_user"),
            bands=arguments.get("bands", 1),
        )
        if isinstance(optimizer := arguments.get("optimizer"), Optimizer):
            adopt_account(optimizer.param_groups, self._account)
        setting = setting_for(inner, arguments.get("precision"), layout.sharded)
        rounding.refuse_unaccepted(rounding.caveats(setting, layout.ranks.size))
        if epochs is None:
            total = check.count("steps", steps)
        else:
            total = check.count("epochs", epochs) * epoch.batches

        require_agreement(layout.ranks, {"the privacy target": (target, delta, total)})
        sigma = accountants.calibrate_the_rest(
            target, delta, self._accountant, self._account.history, lambda s: epoch.price(s, total)
        )
        sigma = layout.ranks.first_ranks_number(sigma)
        private = self.make_private(
            module=module,
            data_loader=data_loader,
            noise_multiplier=sigma,
            steps=total,
            poisson_sampling=poisson_sampling,
            sample_rate=sample_rate,
            **arguments,
        )
        mechanism = mechanism_behind(private[1])
        assert mechanism is not None
        budget = Budget(target, delta, self._accountant)
        mechanism.ledger.hold_to(budget, epoch.price(sigma, total), total)
        return private

    def non_private(self) -> AbstractContextManager[None]:
        """Return a context in which this engine's models are ordinary ones, for public data.

        A backward leaves plain gradients in `grad`, averaged over the ranks. Any optimizer applies
        them, the private one too, and nothing is charged. None of them reaches a private update.
        Ranks that train there all enter together, and not between the micro-batches of a draw.
        """
        return non_private(filter(None, (reference() for reference in self._mechanisms)))

    def get_epsilon(self, delta: float, *, accept_approximate_epsilon: bool = False) -> float:
        """Return an upper bound on ε at `delta` for all steps so far. Any rank may ask, alone.

        With a half-precision `reduce_dtype` it is no bound, and must be accepted as approximate,
        here or in the precision setting.
        """
        self._check_epsilon_request(delta, accept_approximate_epsilon)
        epsilon, remark = accountants.epsilon(self._account.history, delta, self._accountant)
        if remark is not None:
            warnings.warn(remark, stacklevel=2)
        if UNKNOWN_BATCHES in self._account.caveats:
            warnings.warn(record.NOTES[UNKNOWN_BATCHES], stacklevel=2)
        if SEEDED in self._account.caveats and not self._warned_of_seed:
            self._warned_of_seed = True
            warnings.warn(record.NOTES[SEEDED], stacklevel=2)
        return epsilon

    def privacy_record(
        self, delta: float, *, accept_approximate_epsilon: bool = False
    ) -> dict[str, Any]:
        """Return the guarantee as plain data, to publish as JSON. Any rank may ask, alone.

        `fsdp-dp epsilon` recomputes ε from it. docs/privacy.md lists its keys.
        """
        self._check_epsilon_request(delta, accept_approximate_epsilon)
        return record.describe(self._account, self._accountant, float(delta))

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        schedulers: Sequence[Any] = (),
        scaler: Any = None,
        checkpoint_dict: Mapping[str, Any] | None = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        omit_frozen: bool = False,
        **unknown: Any,
    ) -> None:
        """Save the run, with its privacy account, to the folder `path`. All ranks call this.

        An earlier checkpoint there is replaced at once, or else stays whole.

        Args:
            path: A folder that all ranks share.
            module: The model.
            optimizer: Its optimizer.
            schedulers: Objects with `state_dict` and `load_state_dict`.
            scaler: A `GradScaler`.
            checkpoint_dict: Entries of your own. Rank 0's are saved.
            noise_scheduler: One more scheduler, under Opacus' name for it.
            grad_clip_scheduler: Likewise.
            omit_frozen: Leave out the frozen weights, such as the base under LoRA. A load then
                checks that the model has the same ones.
        """
        missing.refuse_keywords("save_checkpoint", unknown)
        more = noise_scheduler, grad_clip_scheduler
        run = self._checkpointed_run(module, optimizer, schedulers, more, scaler)
        contents.save(path, run, checkpoint_dict or {}, check.flag("omit_frozen", omit_frozen))

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        schedulers: Sequence[Any] = (),
        scaler: Any = None,
        noise_scheduler: Any = None,
        grad_clip_scheduler: Any = None,
        **unknown: Any,
    ) -> dict[str, Any]:
        """Load what `save_checkpoint` saved, or raise `CheckpointError` and change nothing.

        All ranks call this, at any world size and under any strategy. Return `checkpoint_dict`,
        with "step" and "epoch" for the steps and whole epochs done, unless it has those keys. Given
        the optimizer, the next loop over the private loader finishes the epoch.
        """
        missing.refuse_keywords("load_checkpoint", unknown)
        more = noise_scheduler, grad_clip_scheduler
        run = self._checkpointed_run(module, optimizer, schedulers, more, scaler)
        found, progress = contents.load(path, run)
        if progress is None:
            return found
        if run.mechanism is None:
            self._loaded[run.module] = progress
        else:
            progress.resume(run.mechanism, run.key)
            progress.warn_of_other_noise(run.mechanism)
        return found

    def explain(self) -> None:
        """Print each parameter's method, dtype and shard group, for the latest private model.

        A method is known once a backward has used the parameter. Any rank may ask, alone.
        """
        if self._latest is None or (mechanism := self._latest[0]()) is None:
            raise RuntimeError("there is no model to explain; call make_private first")
        print(describe(mechanism.hooks, self._latest[1]))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(missing.lacks("PrivacyEngine", name))

    def _check_epsilon_request(self, delta: float, accepted: bool) -> None:
        check.probability("delta", delta)
        if not check.flag("accept_approximate_epsilon", accepted):
            rounding.refuse_unaccepted(self._account.caveats)

    def _checkpointed_run(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        schedulers: Any,
        more: Sequence[Any],
        scaler: Any,
    ) -> contents.Run:
        given = schedulers if isinstance(schedulers, Sequence) else [schedulers]
        return contents.Run(
            account=self._account,
            key=self._key.for_generators(),
            module=stock_ddp.model_in(module),
            optimizer=optimizer,
            schedulers=[scheduler for scheduler in (*given, *more) if scheduler is not None],
            scaler=scaler,
        )
