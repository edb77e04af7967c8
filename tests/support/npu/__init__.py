"""An `npu` device backed by CPU memory, and a `torch_npu` made of strict models of the vendor's ops.

Both change PyTorch for the whole process. They show that the backend keeps to the ops' written
contracts, and say nothing of what the hardware does.
"""

from . import device, vendor_ops


def install(soc_version=221, ops=vendor_ops.CURRENT):
    device.install()
    return vendor_ops.install(soc_version, ops)
