"""Keep an OccamNet working through what users and frameworks do to a module after `wrap`.

An edit, cast, copy, average or load either takes effect, or raises an error with the remedy.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from inspect import isfunction
from typing import Any, NoReturn, TypeVar

import torch
from timm.models import group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from occamnets._common.answers import class_count
from occamnets._common.probe import classifier_of, placement
from occamnets.backbone.cut import EDIT_FIRST, NEW_CLASSIFIERS, drop
from occamnets.backbone.stage import Cut
from occamnets.model import migration
from occamnets.model.head import ExitHead, HeadOptions, KeptHead, MovedLayer, update_hooks
from occamnets.model.metadata import remember
from occamnets.model.policy import POLICY_KEY, ExitPolicy, correct_average

Model = TypeVar("Model", bound="EditableModel")

_FOR_FEATURES = "For features, register a forward hook on a layer of model.backbone."
NO_TRACE = (
    "TorchScript's compiler and torch.fx cannot read an OccamNet, and torch.jit.trace needs it in "
    "eval mode. Use torch.export.export or torch.jit.trace on model.eval(), or "
    f"occamnets.export_onnx, which also skips the work after an exit. {_FOR_FEATURES}"
)
_PARAMETERS_PER_GROUP = 12  # as timm groups a model that has no matcher
_PLAIN_DATA = (int, float, str, tuple, list, dict)
_TIMMS_RECORDS = ("_model_args", "_traits")  # from which `save_for_hf` describes the architecture


class EditableModel(nn.Module):
    """The base class of `OccamNet`: timm's methods, and the overrides of `nn.Module`'s."""

    backbone: Any
    cut: Cut
    exits: Any
    exit_names: list[str]
    head_options: HeadOptions
    gradient_stops: dict[str, bool]
    thresholds: Tensor
    threshold_history: Tensor  # see `history_of`
    image_size: Tensor  # height, width and 1, so that an EMA with earlier zeros keeps their ratios
    shut_exits: Callable[[], None]
    backbone_frozen = False
    grad_checkpointing = False
    _original: Any = None  # the model that a DataParallel replica was made from
    _corrected_history: tuple[int, int] | None = None  # its id and version at the last correction

    @property
    def exit_policy(self) -> ExitPolicy:
        return getattr(self, POLICY_KEY)

    # What timm's scripts expect of a model.

    @property
    def num_classes(self) -> int:
        layers = self.exits[0].classifier.modules()  # quantised ones too
        return [layer.out_features for layer in layers if hasattr(layer, "out_features")][-1]

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        if count != self.num_classes:
            warnings.warn(
                f"num_classes follows the classifiers, which have {self.num_classes} classes. To "
                f"change them, call model.reset_classifier({count}).",
                stacklevel=4,
            )

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Give every exit a fresh classifier, and shut the early exits. Then build the optimiser.

        Args:
            num_classes: The new number of classes.
            global_pool: Part of timm's signature. It must be None.
        """
        if num_classes < 1 or global_pool is not None:
            raise ValueError(
                "An OccamNet needs at least one logit, and its pooling is fixed. Call "
                f"reset_classifier(num_classes) with no global_pool. {_FOR_FEATURES}"
            )
        self._remove_strays()
        remember(self, {"classes": None})
        for head in self.exits:
            if hasattr(head, "classifier"):
                is_kept = isinstance(head, KeptHead)
                width = head.classifier.in_features if is_kept else head.widths[1]
                head.classifier = nn.Linear(width, num_classes).to(*placement(head))
            else:
                resize_classifier(self.backbone, num_classes)
        self.shut_exits()

    def get_classifier(self) -> nn.Module:
        """Return the last exit's final layer."""
        return getattr(self.exits[-1], "classifier", None) or classifier_of(self.backbone)[1]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """If `enable`, recompute each stage in the backward pass, to save memory."""
        self.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.{name}" for name in getattr(self.backbone, "no_weight_decay", set)()}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Map each parameter's name to its depth, for layer-wise rate decay. Exits come last."""
        if hasattr(self.backbone, "group_matcher"):
            matcher = self.backbone.group_matcher(coarse)
            depths = group_parameters(self.backbone, matcher, reverse=True)
        else:
            names = dict(self.backbone.named_parameters())
            depths = {name: i // _PARAMETERS_PER_GROUP for i, name in enumerate(names)}
        depths = {f"backbone.{name}": depth for name, depth in depths.items()}
        return lambda name: depths.get(name, len(depths))

    # Catching up with changes that were made from outside.

    def train(self: Model, mode: bool = True) -> Model:
        self._check_exits()
        super().train(mode)
        if self.backbone_frozen:
            self.backbone.eval()
        # Here too, since compiled code cannot do these itself.
        update_hooks(self, self.gradient_stops)
        self._follow_class_count()
        self._corrected_history = None
        self._follow_averaging()
        return self

    def _follow_edits(self) -> None:
        """Before each call, adapt to any edits of the model, or raise if they have no effect."""
        self._check_exits()
        self._check_layers()
        if not torch.compiler.is_compiling():
            update_hooks(self, self.gradient_stops)
            self._follow_class_count()
        if self.image_size.dtype != torch.float32:  # FSDP's mixed precision goes past `_apply`
            for buffer in self._float32_buffers():
                buffer.data = buffer.float()
        if self.backbone_frozen and self.training:
            for norm in batch_norms(self.backbone):
                # Lightning's SWA blanks the statistics by hand, for an epoch to refill.
                if norm.momentum is None and norm.num_batches_tracked == 0:
                    norm.train()

    def _follow_class_count(self) -> None:
        if len(self.exit_policy.classes.shown) != class_count(self.num_classes):  # new classifiers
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

    def _float32_buffers(self) -> list[Tensor]:
        own = self.thresholds, self.threshold_history, self.image_size
        return [*own, *self.exit_policy.buffers()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move the thresholds and statistics along with the model, but never cast them."""
        exact = set(self._float32_buffers())

        def convert(old: Tensor) -> Tensor:
            new = fn(old)
            return old.to(new.device) if old in exact and new.dtype != old.dtype else new

        return super()._apply(convert, recurse)

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        vars(replica)["_original"] = self
        return replica

    def _process_groups(self) -> dict[Any, tuple[()]]:
        """The process groups that train this model, as keys: see `OccamOutput.learners`."""
        if (ddp := DistributedDataParallel._active_ddp_module) is not None:
            # Under `Join` a rank may stop early, and the others would wait for it.
            return {} if ddp._join_config.enable else {ddp.process_group: ()}
        if any(hasattr(module, "_is_fsdp_managed_module") for module in self.modules()):
            return {None: ()}  # all ranks
        return {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "head_options" not in state:  # as in every pickle up to version 0.3.0
            migration.upgrade_pickle(self)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        is_wrapped = any(key.startswith(f"{prefix}backbone.") for key in state)
        if not is_wrapped and any(prefix + n in state for n, _ in self.backbone.named_parameters()):
            raise RuntimeError(  # with strict=False, it would load nothing and say nothing
                "This state dict is of the model as it was before occamnets.wrap, so its keys do "
                "not fit. Load it into the plain model, and then wrap that."
            )
        self._follow_class_count()
        own = [name for name, _ in self.named_buffers() if not name.startswith("backbone.")]
        is_old = f"{prefix}thresholds" in state and any(prefix + name not in state for name in own)
        if is_old:
            migration.add_routing_buffers(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)  # whose hook may change the last exit
        if is_old:
            migration.add_head_buffers(self, state, prefix)
        gate = state.get(f"{prefix}exits.{len(self.exits) - 1}.gate.0.weight")
        if isinstance(head := self.exits[-1], ExitHead) and gate is not None:
            head.match_skip_connection(width=gate.shape[1])
            self.head_options = replace(self.head_options, skip=head.skip)

    # Refusing the edits that would have no effect.

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(NO_TRACE)

    def __getattr__(self, name: str) -> Any:
        if name == "thresholds":
            self._follow_averaging()
        try:
            return super().__getattr__(name)
        except AttributeError:
            settings = vars(vars(self).get("_modules", {}).get("backbone", object))
            is_shared = not name.startswith("_") or name in _TIMMS_RECORDS
            if is_shared and isinstance(settings.get(name), _PLAIN_DATA):
                return settings[name]  # such as `in_chans`, `num_features` and `pretrained_cfg`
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
        """If the wrapped model had an attribute of this name, say what has become of it."""
        if "cut" not in vars(self) or name == "backbone" or name.startswith("_"):
            return None
        if name in self.cut.dropped:
            return (
                "wrap replaced what follows the last exit with a classifier at each exit, "
                f"model.exits[j].classifier. {NEW_CLASSIFIERS}"
            )
        is_method = isfunction(getattr(type(self.backbone), name, None))
        if name in (self.cut.kept or ()) or name in vars(self.backbone) or is_method:
            advice = f" {NEW_CLASSIFIERS}" if self.cut.keeps_classifier else ""
            return f"The wrapped model's is now model.backbone.{name}.{advice}"
        return None

    def _check_exits(self) -> None:
        if len(self.exits) != len(self.exit_names):
            raise ValueError(
                f"model.exits must hold one head for each of {self.exit_names}. Choose the exits "
                "with occamnets.wrap(exits=...), or shut one with model.thresholds[j] = 2."
            )

    def _check_layers(self) -> None:
        """Raise unless the stages that `wrap` traced still match the backbone's layers."""
        backbone, cut, moved = self.backbone, self.cut, self._moved_paths()
        for path in (*cut.called, *moved):
            if _find(backbone, path) is None:
                raise ValueError(
                    f"model.backbone.{path}, which the stages call, is gone or inside a wrapper. "
                    f"{EDIT_FIRST}"
                )
        for path in (*cut.lost, *moved):
            if isinstance(layer := _find(backbone, path), nn.Module) and list(layer.parameters()):
                raise ValueError(
                    f"model.backbone.{path} is never called as the classifier, since the exits "
                    f"have taken its place. {NEW_CLASSIFIERS}"
                )
        for path, length in cut.lengths:
            layers = _find(backbone, path)
            if isinstance(layers, nn.Sequential | nn.ModuleList) and len(layers) != length:
                raise ValueError(
                    f"{f'model.backbone.{path}'.rstrip('.')} has {len(layers)} layers, and the "
                    f"stages call the {length} that wrap saw. {EDIT_FIRST}"
                )

    def _moved_paths(self) -> list[str]:
        """Where in the backbone the last exit's classifier was, if `wrap` moved it from there."""
        return [path] if (path := getattr(self.exits[-1], "moved_from", None)) else []

    def _remove_strays(self) -> None:
        """Take out again whatever has been put where `wrap` took a layer out."""
        for path in self.cut.lost:
            parent, _, name = path.rpartition(".")
            if name in getattr(owner := _find(self.backbone, parent), "_modules", ()):
                drop(owner, name)
        for path in self._moved_paths():
            if _find(self.backbone, path) is not None:
                self.backbone.set_submodule(path, MovedLayer().train(self.backbone.training))


class Exits(nn.ModuleList):
    """The heads of an OccamNet. Only `nn.Sequential(*model.children())` would call this."""

    def forward(self, *_: Any) -> NoReturn:
        raise TypeError(f"An OccamNet's children do not run one after another. {_FOR_FEATURES}")


def resize_classifier(backbone: nn.Module, num_classes: int) -> None:
    """Replace the backbone's last layer with a fresh one for this many classes."""
    name, old = classifier_of(backbone)
    new: nn.Module
    if isinstance(old, nn.Conv2d):
        new = nn.Conv2d(old.in_channels, num_classes, 1)
    else:
        new = nn.Linear(old.in_features, num_classes, bias=old.bias is not None)
    backbone.set_submodule(name, new.to(*placement(old)))
    for count in vars(backbone).keys() & {"num_classes", "num_labels"}:
        setattr(backbone, count, num_classes)


def adapters_are_disabled(model: EditableModel) -> bool:
    """Whether PEFT has, for now, put back the exits as they were before it trained them."""
    layers = [layer for head in model.exits for layer in (head, *head.children())]
    return any(getattr(layer, "disable_adapters", False) for layer in layers)


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def _find(module: Any, path: str) -> Any:
    """Follow a dotted path of attributes, or return None where it breaks off."""
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
    return module
