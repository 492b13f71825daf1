"""The operators on plain tensors. Each runs on the NPU where there is one, and on the CPU elsewhere."""

import torch

import torch_rknn

rknn = torch.ops.rknn

a, b = torch.randn(2, 64, 256).half(), torch.randn(256, 128).half()
c = rknn.matmul(a, b, out_dtype=torch.float32)  # broadcasts as torch.matmul does
print(f"fp16: largest error {(c - a.double() @ b.double()).abs().max():.1e}")

a = torch.randint(-128, 128, (64, 256), dtype=torch.int8)
b = torch.randint(-128, 128, (256, 128), dtype=torch.int8)
exact = a.long() @ b.long()
print("int8: exact is", torch.equal(rknn.matmul(a, b).long(), exact))

packed = rknn.pack_b(b)  # once, for a B that is used again
print("packed B: exact is", torch.equal(rknn.matmul(a, packed).long(), exact))

# A whole quantized layer: product, bias, rescaling and ReLU in one pass.
bias, scale = torch.randint(-999, 999, (128,), dtype=torch.int32), torch.tensor(2.0**-11)
y = rknn.qmatmul(a, packed, bias=bias, scale=scale, relu=True, out_dtype=torch.int8)
print("qmatmul: exact is", torch.equal(y, ((exact + bias) * scale).round().clamp(0, 127).to(torch.int8)))

print(torch_rknn.npu.report())
