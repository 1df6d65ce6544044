"""PrivacyEngine: wires the parts together.

One step goes: `privacy.loader` draws a batch; `clipping.tape` records the forward;
`clipping.backward` runs the backward and clips; `parallel.accumulator` sums over micro-batches and
ranks; `optimizer` has `privacy.ledger` charge the step, adds `privacy.noise` and calls the user's
optimizer.
"""

import dataclasses
import inspect
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fsdp_dp.clipping.options import Bounds, choose_style, count_noise
from fsdp_dp.clipping.tape import Tape
from fsdp_dp.criterion import PrivateCriterion
from fsdp_dp.explain import describe
from fsdp_dp.optimizer import PrivateOptimizer, check_optimizer, refuse_unusable
from fsdp_dp.parallel.layout import Layout
from fsdp_dp.parallel.ranks import Ranks, require_agreement
from fsdp_dp.precision.models import adopt, set_up_whole, setting_for, setting_of
from fsdp_dp.precision.setting import Precision
from fsdp_dp.privacy import plan as check
from fsdp_dp.privacy.accounting import Accountant
from fsdp_dp.privacy.keys import Key
from fsdp_dp.privacy.ledger import Ledger
from fsdp_dp.privacy.loader import PrivateLoader
from fsdp_dp.privacy.noise import Noise
from fsdp_dp.privacy.plan import Plan
from fsdp_dp.privacy.sampling import Epochs, PoissonDraws, poisson_shares, read_loader

_WITH_CRITERION = ("ghost", "ghost_fsdp")
_WITHOUT_CRITERION = ("hooks", "functorch", "ew")

_ROUNDING = (
    "A half-precision reduce_dtype rounds the sums before the noise, so one example can move them "
    "by more than max_grad_norm, and ε is no true bound. Reduce in fp32, or set "
    "accept_approximate_epsilon=True in the precision setting or in get_epsilon."
)

# The tape that each private model has now. The model's hooks keep it alive.
_TAPES: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Tape]] = weakref.WeakKeyDictionary()


class PrivacyEngine:
    """Makes training differentially private, and keeps the account of what it has spent.

    Args:
        accountant: "prv" for a tight numerical bound, or "rdp" for the looser Rényi bound.
        secure_mode: Take the key for noise and sampling from the operating system. Use this for
            any model that is to be released.
        seed: Derive the key from this number, for experiments. With neither this nor
            `secure_mode`, it is drawn from rank 0's default torch generator.
    """

    def __init__(
        self, *, accountant: str = "prv", secure_mode: bool = False, seed: int | None = None
    ) -> None:
        self._accountant = Accountant(accountant)
        self._secure = check.flag("secure_mode", secure_mode)
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
            raise ValueError(f"seed must be an integer, got {seed!r}")
        if seed is not None and secure_mode:
            raise ValueError("secure_mode=True takes its key from the system; drop seed")
        self._seed = seed
        self._warn_of_seed = not secure_mode
        self._unaccepted_rounding = False
        self._latest: tuple[weakref.ref[Tape], str] | None = None
        self._key: Key | None = None
        self._noise: Noise
        self._draws: PoissonDraws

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
        max_physical_batch_size: int | None = None,
        loss_reduction: str = "mean",
        grad_sample_mode: str | None = None,
        noise_generator: torch.Generator | None = None,
        batch_first: bool = True,
        precision: Any = None,
        clipping: str = "flat",
        target_unclipped_quantile: float | None = None,
        clipbound_learning_rate: float | None = None,
        min_clipbound: float | None = None,
        max_clipbound: float | None = None,
        unclipped_num_std: float | None = None,
    ) -> tuple[Any, ...]:
        """Return (module, optimizer, criterion, data_loader) for private training.

        All ranks call this together, with the same settings and the same data set.

        Args:
            module: The result of `FSDP2Wrapper`, `fully_shard` or `DPDDP`, or a plain module on one
                process. It is hooked in place.
            optimizer: Any optimizer over the module's parameters that needs no closure.
            data_loader: Its `batch_size` is per rank with a `DistributedSampler`, else global.
            noise_multiplier: The noise's standard deviation, in units of `max_grad_norm`.
            max_grad_norm: The bound on each example's gradient, over all parameters together. For
                "per_layer" it may be a list, with one bound per trainable parameter, and for
                "per_group" it is a dict from name patterns to bounds.
            criterion: A `torch.nn` loss, or a function that returns one loss per example.
            poisson_sampling: Draw each example independently for each step. With False the
                loader's own batches are used, and ε claims no amplification.
            max_physical_batch_size: The most examples that a rank gets at once. Larger draws come
                as several batches, and `optimizer.step()` updates after the last.
            loss_reduction: Whether the loss is the "mean" or the "sum" over the batch. The noised
                sum is divided by the expected global batch size for "mean" only.
            grad_sample_mode: Sets only what is returned, as in Opacus: "ghost" and "ghost_fsdp"
                return a criterion (cross entropy unless given); "hooks", "functorch" and "ew" do
                not. By default one is returned if one is given.
            noise_generator: Derive the key from this generator, for experiments.
            batch_first: Must be True.
            precision: A dtype, its name, or a dict of the keys in docs/precision.md, for a module
                that did not get one from its wrapper.
            clipping: "flat", "per_layer", "per_group", "automatic" or "adaptive". The remaining
                arguments are for "adaptive".
            target_unclipped_quantile: The share of examples to leave unclipped; 0.5 by default.
            clipbound_learning_rate: How fast the bound's logarithm follows; 0.2 by default.
            min_clipbound: The lowest bound.
            max_clipbound: The highest bound.
            unclipped_num_std: The noise on the count of unclipped examples. By default it is a
                twentieth of the batch size, and at least twice the noise multiplier.
        """
        if not check.flag("batch_first", batch_first):
            raise ValueError(
                "batch_first=False is not supported; give the model the examples along the first "
                "dimension, and transpose inside its forward"
            )
        if max_physical_batch_size is not None:
            max_physical_batch_size = check.count(
                "max_physical_batch_size", max_physical_batch_size
            )
        criterion = _criterion_to_return(criterion, grad_sample_mode)
        layout, data_loader, epochs = _examine(module, data_loader, poisson_sampling)
        if isinstance(optimizer, PrivateOptimizer):
            optimizer = optimizer.original_optimizer
        check_optimizer(optimizer, layout)
        setting = setting_for(module, precision, layout.sharded)
        refuse_unusable(optimizer, layout, setting)
        adaptive = {
            "target_unclipped_quantile": target_unclipped_quantile,
            "clipbound_learning_rate": clipbound_learning_rate,
            "min_clipbound": min_clipbound,
            "max_clipbound": max_clipbound,
            "unclipped_num_std": unclipped_num_std,
        }
        style = choose_style(module, clipping, max_grad_norm, adaptive)
        sigma = check.non_negative("noise_multiplier", noise_multiplier)
        plan = Plan(
            noise_multiplier=sigma,
            max_grad_norm=style.bound,
            count_noise_multiplier=count_noise(style, unclipped_num_std, sigma, epochs.batch_size),
            batch_size=epochs.batch_size,
            data_size=epochs.data_size,
            poisson=poisson_sampling,
            loss_reduction=check.choice("loss_reduction", loss_reduction, ("mean", "sum")),
        )
        ranks = layout.ranks
        trainable = [piece.name for piece in layout.slices if piece.parameter.requires_grad]
        require_agreement(
            ranks,
            dataclasses.asdict(plan)
            | {
                "clipping": style,
                "precision": dataclasses.replace(setting, high_precision_layers=()),
                "the loader's sampler": epochs,
                "max_physical_batch_size": max_physical_batch_size,
                "the trainable parameters": trainable,
                "secure_mode": self._secure,
            },
        )
        self._ensure_key(ranks, noise_generator)

        if setting is not setting_of(module) and precision is not None:
            (adopt if layout.sharded else set_up_whole)(module, setting)
            setting = setting_of(module) or setting
        if _unaccepted_rounding(setting, ranks):
            self._unaccepted_rounding = True
            warnings.warn(_ROUNDING, stacklevel=2)

        ledger = Ledger(plan, epochs, self._accountant)
        private = PrivateOptimizer(
            optimizer,
            model=module,
            layout=layout,
            plan=plan,
            style=style,
            precision=setting,
            ledger=ledger,
            noise=self._noise,
        )
        if module in _TAPES and (earlier := _TAPES[module]()) is not None:
            earlier.detach()
            if earlier.backward.loss_scale and private.tape.backward.loss_scale:
                private.tape.backward.loss_scale.load(earlier.backward.loss_scale.state())
        private.tape.plain_loss = criterion is None
        _TAPES[module] = weakref.ref(private.tape)
        self._latest = (weakref.ref(private.tape), clipping)

        def shares() -> Iterable[tuple[list[int], int]]:
            if plan.poisson:
                return poisson_shares(self._draws, plan, epochs.batches, ranks)
            return ((batch, len(batch)) for batch in data_loader.batch_sampler or ())

        loader = PrivateLoader(data_loader, shares, ledger, max_physical_batch_size)
        if criterion is None:
            return module, private, loader
        return module, private, PrivateCriterion(criterion, private.tape, loss_reduction), loader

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
        **arguments: Any,
    ) -> tuple[Any, ...]:
        """Like `make_private`, with the noise multiplier chosen to meet a privacy target.

        After `epochs` passes over the loader, or else `steps` optimizer steps, the engine's total ε
        at `target_delta` is at most `target_epsilon`. `optimizer.noise_multiplier` shows the
        choice. The other arguments are those of `make_private`.
        """
        target = check.positive("target_epsilon", target_epsilon)
        delta = check.probability("target_delta", target_delta)
        if (epochs is None) == (steps is None):
            raise ValueError("give the length of training as either epochs or steps")
        inspect.signature(self.make_private).bind_partial(**arguments)  # before the slow search
        if "noise_multiplier" in arguments:
            raise TypeError(
                "make_private_with_epsilon chooses noise_multiplier; drop that argument"
            )
        layout, _, epoch = _examine(module, data_loader, poisson_sampling)
        setting = setting_for(module, arguments.get("precision"), layout.sharded)
        if _unaccepted_rounding(setting, layout.ranks):
            raise ValueError(_ROUNDING)
        total = check.count("steps", steps) if epochs is None else check.count("epochs", epochs)
        total *= 1 if epochs is None else epoch.batches

        def charge(accountant: Accountant, sigma: float) -> None:
            if poisson_sampling:
                accountant.charge_sampled(sigma, epoch.batch_size / epoch.data_size, total)
            else:
                accountant.charge_unsampled(sigma, epoch.cost * -(-total // epoch.batches))

        require_agreement(layout.ranks, {"the privacy target": (target, delta, total)})
        return self.make_private(
            module=module,
            data_loader=data_loader,
            noise_multiplier=self._accountant.calibrate(target, delta, charge),
            poisson_sampling=poisson_sampling,
            **arguments,
        )

    def get_epsilon(self, delta: float, *, accept_approximate_epsilon: bool = False) -> float:
        """Return an upper bound on ε at `delta` for all steps so far. Any rank may ask, alone.

        With a half-precision `reduce_dtype` it is no bound, and must be accepted as approximate,
        here or in the precision setting.
        """
        accepted = check.flag("accept_approximate_epsilon", accept_approximate_epsilon)
        if self._unaccepted_rounding and not accepted:
            raise ValueError(_ROUNDING)
        epsilon = self._accountant.epsilon(check.probability("delta", delta))
        if self._accountant.unknown_steps:
            warnings.warn(
                "Some steps did not train on the private loader's next batch. They are charged "
                "with no amplification, and on the assumption that no batch held an example twice. "
                "For a tight ε, step once on each batch that the loader yields, empty ones too.",
                stacklevel=2,
            )
        if self._warn_of_seed:
            self._warn_of_seed = False
            warnings.warn(
                "This ε holds only while the seed stays secret and cannot be guessed. Use "
                "PrivacyEngine(secure_mode=True) for a model that is to be released.",
                stacklevel=2,
            )
        return epsilon

    def explain(self) -> None:
        """Print each parameter's method, dtype and shard group, for the latest private model.

        A method is known once a backward has used the parameter. Any rank may ask, alone.
        """
        if self._latest is None or (tape := self._latest[0]()) is None:
            raise RuntimeError("there is no model to explain; call make_private first")
        print(describe(tape, self._latest[1]))

    def _ensure_key(self, ranks: Ranks, generator: torch.Generator | None) -> None:
        """Agree on the engine's key at its first use. It and its counters then last for good."""
        if generator is not None and (self._secure or self._seed is not None):
            raise ValueError("pass only one of noise_generator, seed and secure_mode=True")
        if self._key is not None:
            return
        if self._secure:
            key = Key.from_system()
        elif self._seed is not None:
            key = Key.from_seed(self._seed)
        else:  # every rank draws, so that equally seeded generators stay in step
            key = Key.from_generator(torch.default_generator if generator is None else generator)
        self._key = Key(ranks.first_ranks_bytes(key.secret))
        self._noise = Noise(self._key.derive("noise"))
        self._draws = PoissonDraws(self._key.derive("sampling"))


def _unaccepted_rounding(setting: Precision, ranks: Ranks) -> bool:
    rounded = setting.reduce_dtype != "float32" and ranks.size > 1
    return rounded and not setting.accept_approximate_epsilon


def _examine(
    module: nn.Module, loader: DataLoader[Any], poisson: bool
) -> tuple[Layout, DataLoader[Any], Epochs]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("the module has no trainable parameter; unfreeze those to be trained")
    layout = Layout(module)
    loader = loader.original if isinstance(loader, PrivateLoader) else loader
    return (
        layout,
        loader,
        read_loader(loader, layout.ranks, check.flag("poisson_sampling", poisson)),
    )


def _criterion_to_return(
    criterion: Callable[..., Tensor] | None, mode: str | None
) -> Callable[..., Tensor] | None:
    if mode is not None:
        check.choice("grad_sample_mode", mode, _WITH_CRITERION + _WITHOUT_CRITERION)
    if mode in _WITHOUT_CRITERION:
        return None
    if criterion is None:
        return nn.CrossEntropyLoss() if mode in _WITH_CRITERION else None
    if isinstance(criterion, type) or not callable(criterion):
        raise TypeError(
            f"criterion must be a loss such as nn.CrossEntropyLoss(), got {criterion!r}"
        )
    return criterion.original if isinstance(criterion, PrivateCriterion) else criterion
