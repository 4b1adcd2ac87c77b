"""A sweep's file in version 1 of its format."""

# As version 1 wrote it. It must open in every release.
HEADER = """{"format": "tilewright-sweep", "version": 1, "card": {"name": "NVIDIA H100", "arch": "sm_90", "sms": 132, \
"shared_bytes": 232448, "l2_bytes": 52428800, "bandwidth_gb_s": 3000, "tflops": 800, "chiplets": 1}, "settings": \
{"source": "random", "seed": 0, "multiple_of": 1, "changes": {}, "plans": "menu", "model_only": false, "calibration": \
"built in"}, "versions": {"tilewright": "0.1.0", "torch": "2.11.0+cu130", "triton": "3.6.0"}, "date": "2026-12-26"}
"""
PLAN = """{"backend":"hopper","tile":[64,128,128],"schedule":"data_parallel","ctas":54,"stages":4,"warps":4,\
"splits":1,"band":%d}"""
VERSION_1 = f"""{HEADER}\
{{"index":0,"shape":{{"m":384,"n":1024,"k":512}},"flops":402653184,"bytes":2228224,"auto":"torch","torch_us":5,\
"plans":[{{"plan":{PLAN % 6},"predicted_us":11,"us":10}},{{"plan":{PLAN % 1},"predicted_us":11,"us":8}}],\
"torch_predicted_us":6,"torch":"torch.mm"}}
{{"index":2,"shape":{{"m":385,"n":1025,"k":513,"bias":true}},"flops":404885250,"bytes":2235910,"auto":"ours",\
"plans":[{{"plan":{PLAN % 6},"predicted_us":11,"us":10}}],"torch_us":80,"torch":"torch.addmm"}}
{{"index":1,"shape":{{"m":8,"n":8,"k":8}},"flops":0,"bytes":0,"plans":[],"auto":"ours","failures":["\\u001b[2J hung"]}}
"""
