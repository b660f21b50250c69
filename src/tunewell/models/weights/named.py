"""The base class of the readers that give tensors by name."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """Tensors by name, each read or computed only when `__getitem__` asks for it.

    `Mapping`'s own test of membership would read the tensor, so this class looks at the names.
    """

    @abstractmethod
    def _names(self) -> Collection[str]:
        """Return the names of all tensors, without reading any."""

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())
