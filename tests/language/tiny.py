"""Tiny, randomly initialised language models, with a token for each character."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

SPECIALS = ["<end>", "<turn>"]
END, TURN = range(2)
CHARACTERS = string.ascii_lowercase + string.digits + " \n:<>?UAS"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)
SIZES = {"vocab_size": len(CHARACTERS) + 2, "eos_token_id": END, "bos_token_id": None}
SIZES["initializer_range"] = 0.2  # so that a wrong position or mask shows
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 96}
CONFIGS = {
    "llama": transformers.LlamaConfig(tie_word_embeddings=True, **LAYERS, **SIZES),
    "gpt2": transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=96, **SIZES),
    "qwen": transformers.Qwen2Config(**LAYERS, **SIZES),
    "windowed": transformers.MistralConfig(sliding_window=9, **LAYERS, **SIZES),
}


def tokenizer(template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *CHARACTERS])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )


def model(kind="llama", seed=0):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()


def saved(folder, kind="llama", seed=0):
    model(kind, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_log_probs(model, tokens, temperature=1):
    """Of each token after the first, by one unbatched forward pass."""
    logits = model(torch.tensor([tokens], device=model.device)).logits[0, :-1].float().cpu()
    return (logits / temperature).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].numpy()
