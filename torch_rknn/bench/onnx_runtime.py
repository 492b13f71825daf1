"""ONNX Runtime as a peer, on as many threads as torch has."""

from collections.abc import Callable, Mapping, Sequence

import numpy
import onnxruntime
import torch
from onnx import NodeProto, helper, numpy_helper


class Graph:
    """A session whose inputs take any shape, and whose outputs are those of all its nodes."""

    def __init__(
        self,
        nodes: Sequence[NodeProto],
        inputs: Mapping[str, numpy.dtype],
        initializers: Mapping[str, numpy.ndarray],
    ) -> None:
        self._outputs = [name for node in nodes for name in node.output]
        graph = helper.make_graph(
            nodes,
            "peer",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
                for name, dtype in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self._outputs],
            [numpy_helper.from_array(value, name) for name, value in initializers.items()],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def bind(self, **inputs: numpy.ndarray) -> Callable[[], numpy.ndarray]:
        """A call that converts and allocates nothing. It returns the first output, always in one buffer."""
        results = self._session.run(self._outputs, inputs)
        binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        for name, value in zip(self._outputs, results, strict=True):
            binding.bind_output(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)

        def call() -> numpy.ndarray:
            self._session.run_with_iobinding(binding)
            return results[0]

        return call
