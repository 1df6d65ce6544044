"""What is attached to a private model. Every way from torch into the engine starts here."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fsdp_dp import dynamo_compat, torch_compat
from fsdp_dp.clipping.backward.boundary import Gradients, OutputBoundary
from fsdp_dp.clipping.backward.inputs import ModelInputs
from fsdp_dp.clipping.clipper import Clipper
from fsdp_dp.clipping.compiled.whole_model import refuse_compiled_call
from fsdp_dp.clipping.forward.additions import Additions
from fsdp_dp.clipping.forward.call import Call, OutputGradients
from fsdp_dp.clipping.forward.direct_call import DirectCall
from fsdp_dp.clipping.forward.recorder import ForwardRecorder
from fsdp_dp.clipping.forward.spectral import SpectralNorms
from fsdp_dp.clipping.zero_grad import ZeroGrad
from fsdp_dp.closing_hooks import register_closing_hook
from fsdp_dp.errors import UnsupportedModelError
from fsdp_dp.following import tensor as following
from fsdp_dp.parallel.plain import PlainAveraging
from fsdp_dp.trees import tensors_in


class Phase(enum.Enum):
    """What the model is doing. Each phase returns to the one that it was entered from."""

    IDLE = enum.auto()
    FORWARD = enum.auto()  # the user has called it
    BACKWARD = enum.auto()  # the user's backward has reached its outputs
    REPLAY = enum.auto()  # the engine has called it, from BACKWARD or IDLE


class ModelHooks:
    """Sends the model's calls to `recorder`, and its outputs' gradients to `clipper`.

    The model keeps this object alive, and with it the `owner`, which is never called. While it is
    not `private`, the model's calls pass through, and its parameters get plain gradients.
    """

    def __init__(self, recorder: ForwardRecorder, clipper: Clipper, owner: object) -> None:
        self.recorder, self.clipper, self._owner = recorder, clipper, owner
        self.boundary = OutputBoundary(
            recorder,
            clipper.scale,
            functools.partial(self._in_backward, self._train),
            functools.partial(self._in_backward, self._serve_inputs),
        )
        self._phase, self._outer_phase = Phase.IDLE, Phase.IDLE
        self._has_paused = False
        model = recorder.model
        self.private, self._averaging = True, PlainAveraging(model, recorder.layout.ranks)
        self._additions = Additions(model, recorder.layout, recorder.parameters)
        self._direct_call = DirectCall(model, self._needs_hooks)
        self.spectral_norms = SpectralNorms(model, _Hook)
        # FSDP2 gathers weights and casts inputs between the first two.
        self._handles: list[Any] = [
            model.register_forward_pre_hook(_Hook(self._on_call), with_kwargs=True, prepend=True),
            model.register_forward_pre_hook(_Hook(self._before_forward), with_kwargs=True),
            closing := register_closing_hook(model, _Hook(self._close)),
            model.register_forward_hook(_Hook(self._after_forward)),
            ZeroGrad(model, clipper.note_zero_grad),
        ]
        for layer in recorder.layout.layers_gathered_with(model):
            self._handles.append(layer.register_forward_pre_hook(_Hook(self._on_layer_call)))
        dynamo_compat.allow_in_compiled_code(following.Followed)
        closing.divert_compiled_calls(_Hook(self._instead_of_compiled_call))
        if compiled := dynamo_compat.compiled_in_place(model):  # which would pass that by
            model.compile(**compiled.options)

    def detach(self) -> None:
        """Leave the model as it was."""
        self.make_private(with_all_ranks=False)
        self.recorder.detach()
        self._additions.release()
        self._direct_call.remove()
        self.spectral_norms.detach()
        for handle in self._handles:
            handle.remove()

    def make_ordinary(self) -> None:
        """Stop being `private`. The clipped sum of a step that is under way is kept apart."""
        if self._phase is not Phase.IDLE:
            raise RuntimeError(
                "non_private() or disable_hooks() came inside the model's forward or backward; "
                "put it around both"
            )
        if self.private:
            self.clipper.recovery.notice_failure()
            self.clipper.before_forward()  # a second run needs the weights as they are
            self._switch(False)
            self._averaging.start()

    def make_private(self, with_all_ranks: bool = True) -> None:
        """Undo `make_ordinary`. Plain gradients stay in `grad` until an update replaces them."""
        if not self.private:
            self._averaging.stop()
            self._switch(True)
            if with_all_ranks:
                self._averaging.share_buffers()

    def _switch(self, private: bool) -> None:
        recorder = self.recorder
        self.private = recorder.blocks.active = recorder.parameters.refusing = private
        following.forbid_records(self, not private)
        self.spectral_norms.active = private
        recorder.layout.reshard()

    def _needs_hooks(self) -> bool:
        """Tell whether the loop itself runs the model's code, for a gradient or on shards."""
        if (
            not self.private
            or self._phase is not Phase.IDLE
            or torch.compiler.is_dynamo_compiling()
        ):
            return False
        return torch.is_grad_enabled() or self.recorder.layout.sharded

    def _instead_of_compiled_call(self) -> Callable[..., Any] | None:
        trains = torch.is_grad_enabled() or self.recorder.model.training
        return self._call_with_compiled_blocks if self.private and trains else None

    @torch.compiler.disable(reason="a private model is compiled by block; drop fullgraph=True")
    def _call_with_compiled_blocks(self, /, *args: Any, **kwargs: Any) -> Any:
        model, compiled = self.recorder.model, dynamo_compat.compiled_around_here()
        if compiled is None or compiled.module is not model:
            refuse_compiled_call()
        else:
            self.recorder.regions.compile_blocks(compiled.options)
        return getattr(model, torch_compat.CALL_WITH_HOOKS)(*args, **kwargs)

    def _on_layer_call(self, layer: nn.Module, args: Any) -> None:
        if self._needs_hooks():
            self.recorder.parameters.follow_part(layer)

    def _on_call(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.private:
            return following.refuse_records((args, kwargs))
        if torch.compiler.is_dynamo_compiling() and (torch.is_grad_enabled() or model.training):
            refuse_compiled_call()
        replay = self.recorder.replaying
        if self._phase not in (Phase.IDLE, Phase.BACKWARD if replay else None):
            raise UnsupportedModelError(
                "the model was called from inside its own forward or backward; "
                "recurse into, or checkpoint, its submodules instead"
            )
        if not replay and not torch.compiler.is_dynamo_compiling():
            self.clipper.note_call((args, kwargs))
            args, kwargs = self.clipper.loop.strip((args, kwargs))
        if not replay and (torch.is_grad_enabled() or model.training) and self._additions.look():
            self.recorder.parameters.follow_modules()
            self.spectral_norms.follow_modules()
        if not replay and torch.is_grad_enabled():
            self.clipper.before_forward()
            self.recorder.note_arguments(args, kwargs)
            self.clipper.recovery.begin_forward()
        self._outer_phase, self._phase = self._phase, Phase.REPLAY if replay else Phase.FORWARD
        if not torch.compiler.is_dynamo_compiling():
            self._pause_following(True)
        return self.boundary.cut((args, kwargs)) if torch.is_grad_enabled() else (args, kwargs)

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.recorder.begin(args, kwargs) if self.private else None

    def _close(self, *_: Any) -> None:
        """End a call, however it has ended."""
        if self._phase in (Phase.FORWARD, Phase.REPLAY):
            self._phase = self._outer_phase
            if self._has_paused:
                self._pause_following(False)
            self.recorder.stop()

    @torch.compiler.disable
    def _pause_following(self, paused: bool) -> None:
        """Dynamo may trace either end of a call without the other, so the flag pairs them."""
        following.pause(paused - self._has_paused)
        self._has_paused = paused

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not self.private:
            return self._note_shape(args, output)
        if self.recorder.replaying:
            return self.recorder.finish_replay(output)
        forward = self.recorder.finish(output)
        output = forward.output
        if forward.call is not None:
            output = self.boundary.attach(output, forward.call)
            self._additions.note(forward.call, forward.output)
        if not torch.compiler.is_dynamo_compiling():
            output = self.clipper.loop.mark(output, forward.call)
        output = forward.as_returned(output)
        self.clipper.recovery.end_forward()
        return output

    def _note_shape(self, args: Any, output: Any) -> None:
        """Let the criterion tell the examples from their tokens, as it does in an evaluation."""
        axes = self.recorder.axes
        output = axes.of("outputs", output, axes.of_arguments(args).examples).forth(output)
        self.recorder.latest_shape = next((t.shape for t in tensors_in(output)), torch.Size())

    def _train(self, output_grads: list[OutputGradients]) -> None:
        self._additions.refuse_training(call for call, _ in output_grads)
        self.clipper.run(output_grads)

    def _serve_inputs(
        self, call: Call, inputs: ModelInputs, gradients: Gradients, last: bool
    ) -> Gradients:
        if last:  # a plain backward through a model whose own parameters are all frozen
            self._additions.refuse_training([call])
        return self.clipper.run_for_inputs(call, inputs, gradients, last)

    def _in_backward(self, run: Callable[..., Any], *args: Any) -> Any:
        if not self.private:
            raise RuntimeError(
                "the model's forward was private, but its backward runs under non_private() or "
                "disable_hooks(); put both inside, or both outside"
            )
        if torch.compiler.is_dynamo_compiling():
            refuse_compiled_call()
        self.clipper.loop.release_arguments()
        before, self._phase = self._phase, Phase.BACKWARD
        try:
            with self.recorder.regions.in_force(), torch.no_grad():
                return run(*args)
        finally:
            self._phase = before


class _Hook:
    """A module hook that does nothing in a copy of the model, such as a moving average."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __call__(self, *args: Any) -> Any:
        return self._method(*args) if self._method else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
