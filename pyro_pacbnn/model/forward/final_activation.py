"""Whether a network's outputs are probabilities already, where logits are expected."""

from torch import Tensor

_SQUASHES = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose")


def last_squash(outputs: Tensor) -> str | None:
    """`"softmax"` or `"sigmoid"`, if that was the last step that made these outputs.

    It is read from autograd's graph, which shows a function as well as a layer.
    """
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return None if node is None else _SQUASHES.get(node.name())
