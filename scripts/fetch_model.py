"""Downloads the small model as an engine would, so that the demo and the tests can run offline."""

from lockstep.api.config.engine_args import EngineArgs
from lockstep.api.config.model_config import ModelConfig
from lockstep.api.text.tokenizer_files import load_tokenizer
from lockstep.cluster.model import find_model

settings = EngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct")
model = find_model(settings)
ModelConfig(settings, model)
load_tokenizer(settings, model)
model.source.weight_files()
