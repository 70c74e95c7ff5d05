"""A user of int8 exports who has neither this package nor compressed-tensors. Run as a script, like `bare_user.py`."""

import sys
from pathlib import Path

for name in ("sksa_train", "compressed_tensors", "triton"):
    sys.modules[name] = None

import torch  # noqa: E402
import transformers  # noqa: E402

scratch, folders = Path(sys.argv[1]), sys.argv[2:]
load, ids, results = transformers.AutoModelForCausalLM.from_pretrained, torch.load(scratch / "ids.pt"), {}
torch.set_grad_enabled(False)
for folder in folders:
    model, report = load(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values()), report
    results[folder] = model(ids).logits
    first = model.generate(ids, max_new_tokens=2, do_sample=False)[:, -2]
    assert first.equal(results[folder][:, -1].argmax(1))
    halved = load(folder, trust_remote_code=True, dtype=torch.bfloat16)
    assert {x.dtype for name, x in halved.named_parameters() if name.endswith("_scale")} == {torch.float32}
model.save_pretrained(scratch / "saved")
results["saved"] = load(scratch / "saved", trust_remote_code=True)(ids).logits
torch.save(results, scratch / "results.pt")
