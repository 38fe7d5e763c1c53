"""The names of a checkpoint's files."""

CONFIG, ADAPTER_CONFIG, PIPELINE_CONFIG = "config.json", "adapter_config.json", "model_index.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "bpe.codes"),
)
PROCESSOR_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("chat_template.json", "chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)
# Whatever loading one may read.
CHECKPOINT_FILES = (
    *PROCESSOR_FILES,
    *("*config*.json", "*index.json", "modules.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.py"),
)
