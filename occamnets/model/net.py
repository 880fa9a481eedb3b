"""The OccamNet: a backbone with exits, which routes each image to one of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from occamnets._common.answers import NEVER, choose_exits
from occamnets._common.inputs import Labels, check_images, given_images
from occamnets._common.probe import evaluating, noise, placement, probing
from occamnets.backbone.cut import EDIT_FIRST, NEW_CLASSIFIERS
from occamnets.backbone.stage import Carried, Cut
from occamnets.model.edits import NO_TRACE, EditableModel, Exits, adapters_are_disabled, batch_norms
from occamnets.model.head import HeadOptions, HeadOutput, KeptHead, StopGradientHandle, update_hooks
from occamnets.model.hub import HubModel
from occamnets.model.loss import OccamLoss
from occamnets.model.metadata import calibration_of
from occamnets.model.output import NamedOutput, OccamOutput
from occamnets.model.policy import POLICY_KEY, ExitPolicy, history_of

LAYOUT_KEY = "occamnets"  # in a state dict's metadata
_LEARNED_GATE_THRESHOLD = 0.5  # fixed, since such gates decide by themselves


class OccamNet(EditableModel, HubModel):
    """A backbone with early exits, as `wrap` and `load` return it.

    ```python
    loss = occamnets.OccamLoss()(model.train()(images), labels)
    logits = model.eval()(images)
    ```

    In training mode a call returns an `OccamOutput`, for `OccamLoss`. In eval mode it returns plain
    logits, each image's from the exit that its gates chose. Both run every stage on every image.
    `EarlyExit` gives the same answers, and skips the unneeded work.

    Attributes:
        backbone: The wrapped model's modules, without those that no exit needs. Do not call it.
        exits: The head of each exit. `exits[j].gate` is its gate.
        exit_names: The backbone modules that the exits follow.
        thresholds: A float32 threshold for each exit, which each training step sets. An image
            leaves at the first exit `j >= 1` whose gate probability is at least `thresholds[j]`,
            and otherwise at the last. 2.0 shuts an exit.
        threshold_floors: The lowest thresholds that `calibrate` may set. They are 0, except for
            exits that `refit` shut because they may use a shortcut.
        temperatures: What each exit's logits are divided by when it answers, so that their softmax
            is calibrated. `calibrate` sets them, and training resets them to 1.
        exit_policy: The training statistics from which the thresholds are set.
        gradient_stops: For each module that `wrap` hooked, whether its inputs are still detached.
    """

    threshold_floors: Tensor
    temperatures: Tensor
    _latest_size: tuple[int, ...] = ()  # of the images of the latest call in training mode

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
        self.gradient_stops = {}
        device = placement(self.exits)[0]
        thresholds = torch.full((len(exits),), NEVER, dtype=torch.float32, device=device)
        self.register_buffer("thresholds", thresholds)
        self.register_buffer("threshold_floors", torch.zeros_like(thresholds))
        self.register_buffer("temperatures", torch.ones_like(thresholds))
        self.register_buffer("threshold_history", history_of(thresholds))
        self.register_buffer("image_size", thresholds.new_zeros(3))
        self.cut, self.head_options = cut, head_options
        self._reset_policy()

    @property
    def served_shape(self) -> tuple[int, ...] | None:
        """The image shape that it was last trained or calibrated on, which `export_onnx` uses."""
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
        """The wrapped classifier's last layer, if `wrap` moved it into the last exit."""
        last = self.exits[-1]
        return last.classifier if isinstance(last, KeptHead) and last.moved_from else None

    @property
    def stop_gradient_hooks(self) -> dict[str, StopGradientHandle]:
        """The handles of the hooks that `wrap` set, by module name. `remove()` takes one off."""
        stops = self.gradient_stops
        return {name: StopGradientHandle(self, stops, name) for name in stops}

    def forward(
        self,
        images: Tensor | None = None,
        pixel_values: Tensor | None = None,  # not keyword-only, which tracers cannot fill in
        labels: Tensor | None = None,
    ) -> OccamOutput | NamedOutput | Tensor:
        """Classify a batch.

        Args:
            images: A `(B, C, H, W)` batch.
            pixel_values: Hugging Face's name for `images`. The result then always has `.logits`.
            labels: If given, the result has `.logits` and `.loss`, which is that of `OccamLoss()`.
        """
        if isinstance(images, fx.Proxy) or (self.training and torch.jit.is_tracing()):
            raise TypeError(NO_TRACE)
        output = self.forward_exits(given_images(images, pixel_values))
        if labels is not None:
            _, loss = OccamLoss().terms_and_loss(output if self.training else output.logits, labels)
            return NamedOutput(loss=loss, logits=output.logits)
        if self.training:
            return output
        return output.logits if pixel_values is None else NamedOutput(logits=output.logits)

    def forward_exits(self, images: Tensor) -> OccamOutput:
        """Return every exit's result for a batch of `images`, in training or eval mode."""
        check_images(images)
        self._follow_edits()
        if self.training:
            (self._original or self)._latest_size = tuple(images.shape[2:])
        heads = self._run_exits(images) if images.shape[0] else self._run_on_nothing(images)
        return self.routed(heads)

    def routed(self, heads: list[HeadOutput]) -> OccamOutput:
        """Choose an exit for each row from the heads' outputs, and combine those into one."""
        counts = [head.logits.shape[1] for head in heads]
        if any(count != counts[0] for count in counts):
            raise ValueError(f"The exits give {counts} classes, and must agree. {NEW_CLASSIFIERS}")
        exit_logits = torch.stack([head.logits for head in heads], dim=1)
        gate_logits = torch.stack([head.gate_logit for head in heads], dim=1)
        thresholds = self.thresholds
        if adapters_are_disabled(self):  # the thresholds were set for the adapted exits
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
            {self._original or self: self._process_groups()} if self.training else {},
        )

    def exit_metrics(self) -> dict[str, float]:
        """Return the figures of `summary` as a flat dict, as in `wandb.log(model.exit_metrics())`.

        The keys are `exit_threshold/NAME`, `exit_share/NAME` and `exit_cost/NAME`, where NAME is
        the module that the exit follows. The cost is the accuracy lost, and 0.01 is one point.
        Shares and costs are there only while training sets the thresholds.
        """
        return self.exit_policy.metrics(self.exit_names, self.thresholds)

    def summary(self) -> str:
        """Return a table of each exit's threshold, share and accuracy lost, and why any is shut."""
        return self.exit_policy.summary(self.exit_names, self.thresholds, self.threshold_floors)

    def record_batch(
        self, output: OccamOutput, labels: Labels, groups: Iterable[Any], learned_gates: bool
    ) -> None:
        """Set the gates as the exit policy says, after a batch that a loss is training on.

        The ranks of the process `groups` share the policy. `learned_gates` says that the loss
        trains the gates' own layers. The batch's image size becomes the `served_shape`.
        """
        for i, value in enumerate((*self._latest_size, 1) if self._latest_size else ()):
            self.image_size.data[i].fill_(value)  # a copy from the host would wait for a GPU
        if learned_gates:
            self.set_gates(_LEARNED_GATE_THRESHOLD, read_margin=False)
            return
        policy, is_frozen = self.exit_policy, not output.features[-1].requires_grad
        if self.cut.keeps_classifier and is_frozen:
            self.exits[-1].focus_if_untrained(policy.steps == 0)
        has_dropout = self.head_options.dropout > 0
        thresholds = policy.count(output, labels, self.thresholds, groups, has_dropout)
        self.set_gates(thresholds[1:-1], read_margin=True)

    def set_gates(self, thresholds: Tensor | float, *, read_margin: bool) -> None:
        """Set the early exits' thresholds. Their gates read the margin, or their own layers."""
        self._set_thresholds(thresholds)
        for j in range(1, len(self.exits) - 1):
            self.exits[j].gate_reads_margin.data.fill_(read_margin)

    def shut_exits(self) -> None:
        """Send every image to the last exit, and discard the exit policy's statistics."""
        with torch.inference_mode(False):
            self._reset_policy()
        self._set_thresholds(NEVER)

    def freeze_backbone(self, freeze: bool = True) -> "OccamNet":
        """Train only the exits: the backbone takes no gradients, and stays in eval mode.

        That preserves a pretrained backbone, with its BatchNorm statistics. Returns `self`.

        Args:
            freeze: `False` makes every layer trainable.
        """
        self.backbone_frozen = freeze
        if freeze:
            self.backbone.zero_grad()  # an optimiser moves any weight that has a gradient
        self.backbone.requires_grad_(not freeze).train(self.training and not freeze)
        for norm in batch_norms(self.backbone):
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

    def _reset_policy(self) -> None:
        policy = ExitPolicy(len(self.exits), self.num_classes, self.cut.keeps_classifier)
        self.add_module(POLICY_KEY, policy.to(self.thresholds.device).train(self.training))

    def _set_thresholds(self, thresholds: Tensor | float) -> None:
        # Through `data`, or compiled code that has kept them for its backward pass would raise.
        self.thresholds.data[1:-1] = thresholds
        self.threshold_history.data.copy_(history_of(self.thresholds))
        self.threshold_floors.data.zero_()
        self.temperatures.data.fill_(1)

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

    def layout(self) -> dict[str, Any]:
        """What its weights do not show of how it was wrapped. State dicts carry this too."""
        return {
            "exits": list(self.exit_names),
            "image_shape": list(self.cut.image_shape),
            "heads": dict(vars(self.head_options)),
            "stop_gradient_hooks": [name for name, is_on in self.gradient_stops.items() if is_on],
            "keep_head": self.cut.keeps_classifier,
            "moved_layer": self.moved_layer is not None,
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][LAYOUT_KEY] = self.layout()

    def _card_figures(self) -> str:
        if (found := calibration_of(self)) is None:
            return self.summary()
        shares = ", ".join(f"{s:.0%} at exit {j}" for j, s in enumerate(found["exit_rates"]) if j)
        measure = "Accuracy" if found["labelled"] else "Agreement with the last exit"
        return (
            f"{self.summary()}\n\nOn the {found['images']:,} calibration images:\nExit rates: "
            f"{shares}\n{measure}: {found['accuracy']:.1%}, and {found['last_exit_accuracy']:.1%} "
            f"at the last exit alone\nSpeed-up over the plain model: {found['speedup']:.2f}x, on "
            f"{found['device']}"
        )

    def extra_repr(self) -> str:
        return f"exit_names={self.exit_names}\n{self.summary()}"


def check_occamnet(model: object, user: str) -> None:
    """Raise unless `model` is an OccamNet that still runs. The error names `user`, the caller."""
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


def _keep_statistics() -> None:
    """Stands in for a frozen layer's `reset_running_stats`. Pickles hold this name."""
