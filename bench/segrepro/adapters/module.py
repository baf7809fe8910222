"""Any `nn.Module` from images to logits."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD
from segrepro.adapters.support.outputs import pick_output
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.wrapped import Deviations, Means, Wrapped
from segrepro.catalog.libraries import first_line
from segrepro.errors import InputError, unknown_name

CLASS_COUNT_KEYWORDS = ("classes", "num_classes", "n_classes", "num_labels")


class Module(Wrapped):
    """The network is `factory(**arguments)`, given the class count and `pretrained` if it names them.

    output: the key, attribute or index of the logits, where the network returns several things.
    margin: the pixels at each edge that unpadded convolutions leave unscored.
    trunk: the names of its pretrained submodules.
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        factory: Callable[..., Any],
        arguments: dict[str, Any] | None = None,
        mean: Means = IMAGENET_MEAN,
        std: Deviations = IMAGENET_STD,
        input_size: tuple[PositiveInt, PositiveInt] | None = None,
        size_multiple: PositiveInt = 1,
        min_side: PositiveInt = 1,
        output: str | NonNegativeInt | None = None,
        margin: NonNegativeInt | None = None,
        probabilities: bool | None = None,
        trunk: tuple[str, ...] = (),
    ) -> None:
        network = call_factory(factory, classes, pretrained, arguments or {})
        super().__init__(
            network,
            classes,
            mean=mean,
            std=std,
            input_size=input_size,
            size_multiple=size_multiple,
            min_side=min_side,
            probabilities=probabilities,
        )
        submodules = dict(network.named_modules())
        for name in set(trunk) - submodules.keys():
            raise unknown_name("submodule", name, dict(network.named_children()), "trunk")
        self._trunks = [submodules[name] for name in trunk]
        self.output, self.margin = output, margin
        self._calls_view = False

    def trunks(self) -> list[nn.Module]:
        return self._trunks

    def logits(self, pixels: Tensor) -> Tensor:
        return self._picked(self._returned(pixels))

    def heads(self, pixels: Tensor) -> list[Tensor]:
        returned = self._returned(pixels)
        main, others = self._picked(returned), () if isinstance(returned, Tensor) else _tensors(returned)
        return [main, *(t for t in others if t is not main and t.ndim == 4 and t.shape[1] == main.shape[1])]

    def _returned(self, pixels: Tensor) -> Any:
        try:
            return self._contiguously(pixels) if self._calls_view else self.network(pixels)
        except RuntimeError as error:
            if "view size is not compatible" in str(error) and not self._calls_view:
                self._calls_view = True
                return self._returned(pixels)
            if "must match" in str(error) or "too small" in str(error) or "can't be greater" in str(error):
                raise InputError(
                    f"The network fails on {pixels.shape[3]}×{pixels.shape[2]} pixels ({first_line(error)}). "
                    "If it takes only some sizes, set size_multiple (often 32), min_side or input_size."
                ) from error
            raise

    def _picked(self, returned: Any) -> Tensor:
        if isinstance(returned, Tensor):
            return returned
        tensors = {key: value for key, value in _entries(returned).items() if isinstance(value, Tensor)}
        if self.output is None and tensors:
            settled = self.trained_here or bool(self.aux_weight)
            return tensors[pick_output(tensors, self.classes, first_if_several=settled)]
        names = list(getattr(returned, "_fields", ()))
        key = dict[Any, str](enumerate(names)).get(self.output, self.output)
        if key not in tensors:
            fix = f"Set output to one of: {', '.join(map(str, tensors))}." if tensors else "Return a tensor."
            raise InputError(
                f"Cannot find the logits in the {type(returned).__name__} from the network. {fix}"
            )
        return tensors[key]

    def _contiguously(self, pixels: Tensor) -> Any:
        """Run the network on contiguous maps, for code whose `view` calls break under channels-last."""
        with ExitStack() as hooks:
            for layer in self.network.modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, maps: maps.contiguous()))
            return self.network(pixels.contiguous())


def call_factory(
    factory: Callable[..., Any], classes: int, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    name, signature = getattr(factory, "__name__", factory), inspect.signature(factory)
    offered = dict.fromkeys(CLASS_COUNT_KEYWORDS, classes) | {"pretrained": pretrained}
    keywords = {key: value for key, value in offered.items() if key in signature.parameters} | arguments
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise InputError(f"The factory {name} cannot be called: {error}. Correct `arguments`.") from error
    network = factory(**keywords)
    if not isinstance(network, nn.Module):
        raise InputError(f"The factory {name} returned {type(network).__name__}. Return a torch nn.Module.")
    return network


def _tensors(returned: Any) -> list[Tensor]:
    """Deep supervision often returns a list of logits beside the main ones."""
    groups = (each if isinstance(each, list | tuple) else [each] for each in _entries(returned).values())
    return [each for group in groups for each in group if isinstance(each, Tensor)]


def _entries(returned: Any) -> dict[Any, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return {name: getattr(returned, name) for name in dir(returned) if not name.startswith("_")}
