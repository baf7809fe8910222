"""What a benchmark sets against our fast paths: the same network in stock layers, or in ONNX Runtime."""

import copy
import warnings

import torch
from torch import nn


def in_stock_layers(model):
    """A copy in evaluation or training mode as before, whose every convolution is torch's own."""
    stock = copy.deepcopy(model)
    for layer in stock.modules():
        for kind in (nn.Conv2d, nn.ConvTranspose2d):
            if isinstance(layer, kind):
                layer.__class__ = kind
    return stock


def has_onnx_runtime(hardware):
    """As a peer at this precision: on a CPU it has no bfloat16."""
    return not hardware.is_gpu and hardware.precision == "float32"


class _Function(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, pixels):
        return self.call(self.network, pixels)


def in_onnx_runtime(network, call, example):
    """`call(network, pixels)` as a function that gives a list of tensors, for pixels of the example's shape.

    A fixed shape lets the runtime optimise most. It has torch's number of threads.
    """
    import onnxruntime

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        function = _Function(network, call).eval()
        program = torch.onnx.export(function, (example.contiguous(),), input_names=["pixels"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda pixels: [*map(torch.from_numpy, session.run(None, {"pixels": pixels.contiguous().numpy()}))]
