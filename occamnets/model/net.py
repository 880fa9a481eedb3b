"""A backbone with exits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from inspect import isfunction
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from occamnets._common.answers import NEVER, choose_exits
from occamnets._common.inputs import check_images, given_images
from occamnets._common.probe import evaluating, noise, placement, probing
from occamnets.backbone.cut import EDIT_FIRST, NEW_CLASSIFIERS
from occamnets.backbone.stage import Carried, Cut
from occamnets.model import migration
from occamnets.model.edits import (
    NO_TRACE,
    Exits,
    TimmInterface,
    adapters_are_disabled,
    check_exits,
    check_keys,
    check_layers,
)
from occamnets.model.head import HeadOptions, HeadOutput, KeptHead
from occamnets.model.hooks import StopGradientHandle, update_hooks
from occamnets.model.output import NamedOutput, OccamOutput
from occamnets.model.policy import ExitPolicy, correct_average, history_of, in_float32, summary

_ALWAYS_FLOAT32 = ("thresholds", "threshold_history", "image_size")


class OccamNet(TimmInterface, nn.Module):
    """A backbone with gated exits, as `wrap` and `load` return it.

    In training mode a call gives an `OccamOutput` for `OccamLoss`. In eval mode it gives plain
    logits, each row from the exit that its gates chose. Both run every stage on every row;
    `EarlyExit` gives the same answers and skips the work.

    Attributes:
        backbone: the wrapped model's modules, less those that no exit needs. Do not call it.
        exits: one head for each exit. `exits[j].gate` is its gate.
        exit_names: the backbone modules that the exits read.
        thresholds: a row leaves at the first exit j >= 1 whose gate probability is at least
            `thresholds[j]`, else at the last. 2.0 means never. Always float32. Each step of
            training sets them.
        threshold_floors: below which `calibrate` does not go, since `refit` found a shortcut that
            those exits may take. 0 where there is none.
        temperatures: what each exit's logits are divided by where it answers, so that their softmax
            is calibrated. `calibrate` sets them, and training puts them back to 1.
        ledger: what leaving at each exit would have cost in training. `summary()` reads it.
        gradient_stops: for each module that `wrap` hooked, whether its inputs are still detached.
    """

    backbone: nn.Module
    thresholds: Tensor
    threshold_floors: Tensor
    temperatures: Tensor
    threshold_history: Tensor  # see averaging.py
    image_size: Tensor  # height, width and 1, so that an EMA with earlier zeros keeps their ratios
    backbone_frozen = False
    _original: OccamNet | None = None  # of a DataParallel replica
    _latest_size: tuple[int, ...] = ()  # of the images of a call in training mode
    _corrected_history: tuple[int, int] | None = None  # its id and version

    def __init__(
        self,
        backbone: nn.Module,
        cut: Cut,
        exits: Mapping[str, nn.Module],
        head_options: HeadOptions,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.exits = Exits(exits.values())
        self.exit_names = list(exits)
        self.gradient_stops: dict[str, bool] = {}
        device = placement(self.exits)[0]
        thresholds = torch.full((len(exits),), NEVER, dtype=torch.float32, device=device)
        self.register_buffer("thresholds", thresholds)
        self.register_buffer("threshold_floors", torch.zeros_like(thresholds))
        self.register_buffer("temperatures", torch.ones_like(thresholds))
        self.register_buffer("threshold_history", history_of(thresholds))
        self.register_buffer("image_size", thresholds.new_zeros(3))
        self.ledger = ExitPolicy(len(exits), self.num_classes).to(device)
        self.cut = cut
        self._head_options = head_options

    @property
    def head_options(self) -> HeadOptions:
        return self._head_options

    @property
    def served_shape(self) -> tuple[int, ...] | None:
        """The shape of the images that it was last trained or calibrated on, for `export_onnx`."""
        height, width, weight = self.image_size.tolist()
        if not weight:
            return None
        return self.cut.image_shape[0], round(height / weight), round(width / weight)

    @served_shape.setter
    def served_shape(self, shape: Sequence[int]) -> None:
        with torch.inference_mode(False):
            self.image_size = self.image_size.new_tensor([*shape[1:], 1])

    @property
    def moved_layer(self) -> nn.Linear | None:
        """The last layer of a classifier that `wrap` kept by default, which the last exit holds."""
        last = self.exits[-1]
        return last.classifier if isinstance(last, KeptHead) and last.moved_from else None

    @property
    def stop_gradient_hooks(self) -> dict[str, StopGradientHandle]:
        """The handles of the hooks that `wrap` set, by module name."""
        stops = self.gradient_stops
        return {name: StopGradientHandle(self, stops, name) for name in stops}

    def forward(
        self,
        images: Tensor | None = None,
        pixel_values: Tensor | None = None,  # not keyword-only, which tracers cannot fill in
        labels: Tensor | None = None,
    ) -> OccamOutput | NamedOutput | Tensor:
        """Called in Hugging Face's manner, it answers in that manner.

        With `labels=` the result has `.loss`, which is `OccamLoss()`'s, and `.logits`. With
        `pixel_values=` it has `.logits` in eval mode too.
        """
        if isinstance(images, fx.Proxy) or (self.training and torch.jit.is_tracing()):
            raise TypeError(NO_TRACE)
        output = self.forward_exits(given_images(images, pixel_values))
        if labels is not None:
            from occamnets.model.loss import OccamLoss

            terms = OccamLoss().adjusted_terms(output if self.training else output.logits, labels)
            loss = terms["output"] + terms["cam"] + terms["gate"]
            return NamedOutput(loss=loss, logits=output.logits)
        if self.training:
            return output
        return output.logits if pixel_values is None else NamedOutput(logits=output.logits)

    def forward_exits(self, images: Tensor) -> OccamOutput:
        """Every exit's result, in either mode."""
        check_images(images)
        self._follow_edits()
        if self.training:
            (self._original or self)._latest_size = tuple(images.shape[2:])
        heads = self._run_exits(images) if images.shape[0] else self._run_on_nothing(images)
        return self.routed(heads)

    def routed(self, heads: list[HeadOutput]) -> OccamOutput:
        """The output that these results of its heads make."""
        counts = [head.logits.shape[1] for head in heads]
        if any(count != counts[0] for count in counts):
            raise ValueError(f"The exits give {counts} classes, and must agree. {NEW_CLASSIFIERS}")
        exit_logits = torch.stack([head.logits for head in heads], dim=1)
        gate_logits = torch.stack([head.gate_logit for head in heads], dim=1)
        thresholds = self.thresholds
        if adapters_are_disabled(self):  # then these are not the exits that earned them
            thresholds = torch.full_like(thresholds, NEVER)
        chosen = choose_exits(gate_logits, thresholds)
        logits = exit_logits.gather(1, chosen[:, None, None].expand(-1, 1, counts[0]))[:, 0]
        return OccamOutput(
            logits / self.temperatures.to(logits)[chosen, None],
            exit_logits,
            gate_logits,
            tuple(head.features for head in heads),
            tuple(head.class_weight for head in heads),
            tuple(head.class_bias for head in heads),
            {self._original or self: _process_groups(self)} if self.training else {},
        )

    def summary(self) -> str:
        """A table of the exits: their thresholds, shares and costs, and why any is shut."""
        kept = self.cut.keeps_classifier
        return summary(self.exit_names, self.thresholds, self.threshold_floors, self.ledger, kept)

    def set_gates(self, thresholds: Tensor | float, *, read_margin: bool) -> None:
        """Have the gates read the top logit's margin or their own layers, against these."""
        self._set_thresholds(thresholds)
        for j in range(1, len(self.exits) - 1):
            head: Any = self.exits[j]  # or a wrapper that passes its attributes on, as PEFT's does
            head.gate_reads_margin.data.fill_(read_margin)

    def note_training_size(self) -> None:
        """Make the size of the latest images the `served_shape`, now that a loss trains on them."""
        for i, value in enumerate((*self._latest_size, 1) if self._latest_size else ()):
            self.image_size.data[i].fill_(value)  # a copy from the host would wait for a GPU

    def shut_exits(self) -> None:
        """Send every image to the last exit, and forget what the others had earned."""
        with torch.inference_mode(False):
            ledger = ExitPolicy(len(self.exits), self.num_classes).to(self.thresholds.device)
        self.ledger = ledger.train(self.training)
        self._set_thresholds(NEVER)

    def _set_thresholds(self, thresholds: Tensor | float) -> None:
        # Through `data`, or compiled code that has kept them for its backward pass would raise.
        self.thresholds.data[1:-1] = thresholds
        self.threshold_history.data.copy_(history_of(self.thresholds))
        self.threshold_floors.data.zero_()
        self.temperatures.data.fill_(1)

    def freeze_backbone(self, freeze: bool = True) -> OccamNet:
        """Train only the exits: the backbone takes no gradients, and stays in eval mode.

        That keeps what a pretrained backbone learned, its BatchNorm statistics too. `False` frees
        every layer.
        """
        self.backbone_frozen = freeze
        if freeze:
            self.backbone.zero_grad()  # an optimiser moves any weight that has a gradient
        self.backbone.requires_grad_(not freeze).train(self.training and not freeze)
        for norm in _batch_norms(self.backbone):
            vars(norm).pop("reset_running_stats", None)
            if freeze:  # SWA's `update_bn` resets statistics that eval mode would not refill
                vars(norm)["reset_running_stats"] = _keep_statistics
        return self

    def detach_early_exits(self, detach: bool) -> None:
        """Keep the exits between the first and the last from training the backbone, or let them."""
        for name in (f"exits.{j}" for j in range(1, len(self.exits) - 1)):
            if detach:
                self.gradient_stops[name] = True
            elif name in self.gradient_stops:
                self.stop_gradient_hooks[name].remove()
        update_hooks(self, self.gradient_stops)

    def train(self, mode: bool = True) -> OccamNet:
        check_exits(self)
        super().train(mode)
        if self.backbone_frozen:
            self.backbone.eval()
        # For compiled code, which cannot do these itself.
        update_hooks(self, self.gradient_stops)
        self._follow_class_count()
        self._corrected_history = None
        self._follow_averaging()
        return self

    def _follow_edits(self) -> None:
        """Make up for what has been done to the model since `wrap`, or say that it is in vain."""
        check_exits(self)
        check_layers(self)
        if not torch.compiler.is_compiling():
            update_hooks(self, self.gradient_stops)
            self._follow_class_count()
        if self.image_size.dtype != torch.float32:  # FSDP's mixed precision goes past `_apply`
            for buffer in (*map(self.get_buffer, _ALWAYS_FLOAT32), *self.ledger.buffers()):
                buffer.data = buffer.float()
        if self.backbone_frozen and self.training:
            for norm in _batch_norms(self.backbone):
                # Lightning's SWA blanks the statistics by hand, for an epoch to refill.
                if norm.momentum is None and norm.num_batches_tracked == 0:
                    norm.train()

    def _follow_class_count(self) -> None:
        if len(self.ledger.classes.shown) != self.num_classes:  # the classifiers were replaced
            self.shut_exits()

    def _follow_averaging(self) -> None:
        """Correct the thresholds of an EMA copy. That reads the device, once after each update."""
        if self.training or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        thresholds, history = map(self._buffers.get, ("thresholds", "threshold_history"))
        if thresholds is None or history is None or history.is_meta or history.is_inference():
            return
        if self._corrected_history != (state := (id(history), history._version)):
            self._corrected_history = state
            correct_average(thresholds, history)

    def _run_exits(self, images: Tensor) -> list[HeadOutput]:
        asked = self.grad_checkpointing or self.cut.wants_checkpointing(self.backbone)
        recompute = asked and torch.is_grad_enabled()
        outputs = []
        carried: Carried = (images,)
        for stage, head in zip(self.cut.stages(self.backbone), self.exits, strict=True):
            arguments = (self.backbone, carried, images.shape[2:])
            if recompute:
                feature_map, carried = checkpoint(stage, *arguments, use_reentrant=False)
            else:
                feature_map, carried = stage(*arguments)
            kept = (carried, self.backbone) if stage.classifier is not None else ()
            outputs.append(head(feature_map, *kept))
        return outputs

    def _run_on_nothing(self, images: Tensor) -> list[HeadOutput]:
        """Many backbones fail on an empty batch, so run one blank image and keep no row of it."""
        with evaluating(self):
            outputs = self._run_exits(images.new_zeros(1, *images.shape[1:]))
        return [
            o._replace(logits=o.logits[:0], gate_logit=o.gate_logit[:0], features=o.features[:0])
            for o in outputs
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = {name: in_float32(fn, getattr(self, name)) for name in _ALWAYS_FLOAT32}
        super()._apply(fn, recurse)
        self._buffers.update(exact)
        return self

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica)["_original"] = self
        return replica

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(NO_TRACE)

    # A layer of the model that was wrapped is no longer where its owner is used to finding it.

    def __getattr__(self, name: str) -> Any:
        if name == "thresholds":
            self._follow_averaging()
        try:
            return super().__getattr__(name)
        except AttributeError:
            if whereabouts := self._whereabouts(name):
                raise AttributeError(f"OccamNet has no {name!r}. {whereabouts}") from None
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter):
            self._check_is_called(name)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_is_called(name)
        super().add_module(name, module)

    def _check_is_called(self, name: str) -> None:
        if name not in self._modules and (whereabouts := self._whereabouts(name)):
            raise AttributeError(f"An OccamNet would never use model.{name}. {whereabouts}")

    def _whereabouts(self, name: str) -> str | None:
        if "cut" not in vars(self) or name == "backbone" or name.startswith("_"):
            return None
        if name in self.cut.dropped or name == "get_classifier":
            return (
                "wrap replaced what follows the last exit with a classifier at each exit, "
                f"model.exits[j].classifier. {NEW_CLASSIFIERS}"
            )
        is_method = isfunction(getattr(type(self.backbone), name, None))
        if name in (self.cut.kept or ()) or name in vars(self.backbone) or is_method:
            advice = f" {NEW_CLASSIFIERS}" if self.cut.keeps_classifier else ""
            return f"The wrapped model's is now model.backbone.{name}.{advice}"
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migration.renamed_attributes(state))
        migration.complete_model(self)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        check_keys(self.backbone, state, prefix)
        self._follow_class_count()
        migration.add_routing_buffers(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)  # whose hook may change the last exit
        migration.match_skip_connection(self, state, prefix)
        migration.add_inner_buffers(self, state, prefix)

    def extra_repr(self) -> str:
        return f"exit_names={self.exit_names}\n{self.summary()}"


def _process_groups(model: nn.Module) -> dict[Any, tuple[()]]:
    """Those of the ranks that take each step together, under DistributedDataParallel or FSDP."""
    if (ddp := DistributedDataParallel._active_ddp_module) is not None:
        return {} if ddp._join_config.enable else {ddp.process_group: ()}  # a rank may stop early
    if any(hasattr(module, "_is_fsdp_managed_module") for module in model.modules()):
        return {None: ()}  # all ranks
    return {}


def _batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def _keep_statistics() -> None:
    """Stands in for a frozen layer's `reset_running_stats`."""


def check_occamnet(model: object, user: str) -> None:
    """It must be one, and still take the images that `user` will probe it with."""
    if not isinstance(model, OccamNet):
        raise TypeError(
            f"{user} takes an OccamNet, not {type(model).__name__}. Pass what occamnets.wrap "
            "returned, without any DistributedDataParallel, EMA or torch.compile around it."
        )
    try:
        with probing(model):
            model.forward_exits(noise(model, model.cut.image_shape, rows=1))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{user} cannot use this model: since an edit, it fails on images of shape "
            f"{model.cut.image_shape}, for which it was wrapped. {EDIT_FIRST}\n{error}"
        ) from error
