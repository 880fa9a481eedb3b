"""`save_pretrained`, `from_pretrained` and `push_to_hub`, for an OccamNet and a cascade."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import ModelCard, ModelHubMixin, snapshot_download
from torch import nn

from occamnets._common.files import replacing

_CARD = """---
{{ card_data }}
---

An image classifier that answers easy images early, to save computation.

```python
import occamnets

model = occamnets.{{ kind }}.from_pretrained("USER/NAME")  # this page's id, or a folder
```

```occamnets
{{ figures }}
```
"""
_FIGURES = re.compile(rb"```occamnets\s.*?```", re.DOTALL)


class HubModel(
    ModelHubMixin,
    library_name="occamnets",
    pipeline_tag="image-classification",
    model_card_template=_CARD,
):
    """The Hub's methods, on the folders of `occamnets.save` and `occamnets.load`."""

    # Those two functions. `sources/saved.py` sets them, since they need the layers above this one.
    save_folder: ClassVar[Callable[..., None]]
    load_folder: ClassVar[Callable[..., Any]]
    _card_figures: Callable[[], str]
    num_classes: Any

    def __new__(cls, *_: Any, **__: Any) -> Any:
        return object.__new__(cls)  # the mixin's would copy the arguments into a config

    def save_pretrained(
        self,
        save_directory: str | Path,
        *,
        config: Any = None,
        repo_id: str | None = None,
        push_to_hub: bool = False,
        model_card_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> str | None:
        """Save the model as `occamnets.save` does, with a model card.

        If the folder already has a card, only its figures are replaced.

        Args:
            save_directory: The folder to write.
            config: A dict with `save`'s `classes` and `preprocessing`. `push_to_hub` takes it too.
            repo_id: The repository to push to. By default, the folder's name.
            push_to_hub: Also push the model to the Hugging Face Hub.
            model_card_kwargs: Values for the card's template.
            **options: More arguments for `push_to_hub`.
        """
        # Not through the mixin's, which deletes any config.json before a save can be refused.
        HubModel.save_folder(self, folder := Path(save_directory), **config or {})
        if not (marker := folder / "config.json").exists():  # `from_pretrained` asks for it first
            marker.write_text('{"library_name": "occamnets"}\n')
        text = str(self.generate_model_card(**model_card_kwargs or {})).encode()
        if (card := folder / "README.md").exists():
            text = _FIGURES.sub(lambda _: b"".join(_FIGURES.findall(text)), card.read_bytes())
        with replacing(card) as partial:
            partial.write_bytes(text)
        if not push_to_hub:
            return None
        name = repo_id or folder.name
        return self.push_to_hub(name, model_card_kwargs=model_card_kwargs, **options)

    def generate_model_card(self, *_: Any, **fields: Any) -> ModelCard:
        own = {"kind": type(self).__name__, "figures": self._card_figures()}
        return super().generate_model_card(**own | fields)

    @classmethod
    def _from_pretrained(  # type: ignore[override]
        cls, *, model_id: str, backbone: Any = None, exits: Any = None, **options: Any
    ) -> Any:
        """The mixin passes the config's `exits`, and its `backbone` unless the user gave one."""
        folder = model_id if Path(model_id).is_dir() else snapshot_download(model_id, **options)
        model = HubModel.load_folder(folder, backbone if isinstance(backbone, nn.Module) else None)
        if not isinstance(model, cls):
            raise ValueError(
                f"{model_id} holds a model of type {type(model).__name__}, not {cls.__name__}. "
                "occamnets.load opens a folder of any kind."
            )
        return model
