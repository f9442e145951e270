"""`sglang serve` without torchvision's and SGLang's compiled operators, which need CUDA to load.

Some imports look a few of them up. Those are declared here, and raise if they are called. SGLang's
workers import this file again.
"""

import torch

for name in (
    *("torchvision::nms", "torchvision::qnms", "sgl_kernel::fused_gdn_gating_cpu"),
    "sgl_kernel::fused_sigmoid_gating_delta_rule_update_cpu",
):
    torch.library.define(name, "(Tensor a, Tensor b, float c) -> Tensor")

if __name__ == "__main__":
    from sglang.cli.main import main

    main()
