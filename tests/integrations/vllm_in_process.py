"""An expert model in this process, as a channel's target and as the target of a program's own sender."""

import os
from concurrent.futures import ThreadPoolExecutor

import vllm
from transformers.core_model_loading import revert_weight_conversion
from vllm_driver import sample
from vllm_models import continuation, mixtral, save

from shoal import weights
from shoal.integrations.vllm import EXTENSION, ChannelTarget, Engines

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
model = mixtral(0)
llm = vllm.LLM(save(model), worker_extension_cls=EXTENSION, dtype="float32", enforce_eager=True)

target = ChannelTarget(llm, mixtral(0).to("meta"))
copies = {name.rpartition(".")[2] for name, one in target.weights().items() if not isinstance(one, list)}
assert copies == {"gate_up_proj", "down_proj"}
sender, receiver = weights.Sender(model.state_dict), weights.Receiver(target.weights)
descriptions = [sender.describe(), receiver.describe()]
sender.connect(descriptions)
receiver.connect(descriptions)
for seed in 1, 2:
    model.load_state_dict(mixtral(seed).state_dict())
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(sender.send)
        target.pushed(receiver.receive().version)
    assert sample(llm) == continuation(model) != continuation(mixtral(seed - 1))

model = mixtral(0)
engines = Engines(llm.collective_rpc)
engines.connect(sender := weights.Sender(lambda: revert_weight_conversion(model, model.state_dict())))
engines.push(sender)
assert sample(llm) == continuation(model)
