"""Unchanged models, with random weights, each called so that its forward logs.

Each builder returns the model and `step(compiled_model)`. Tensors go to the default device.
"""

import torch

VOCABULARY, WIDTH, HEADS, LENGTH = 512, 128, 4, 64


def _tokens(batch, length=LENGTH):
    return torch.randint(4, VOCABULARY, (batch, length))


def _frozen(model):
    return model.eval().requires_grad_(False)


def gpt2(batch):
    """A training step. The default loss is announced with warning_once."""
    return _training(_tokens(batch), vocab_size=VOCABULARY, n_embd=WIDTH, n_head=HEADS, n_layer=2)


def gpt2_124m(batch):
    """A training step of GPT-2 124M on 128 tokens, with the same warning_once."""
    return _training(_tokens(batch, 128))


def _training(ids, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**sizes)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0  # so that results compare
    config.bos_token_id = config.eos_token_id = 1
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    mask = torch.ones_like(ids)

    def step(compiled):
        optimizer.zero_grad()
        loss = compiled(ids, attention_mask=mask, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


def llama(batch):
    """Asking SDPA for attention weights brings a warning_once inside the layer loop."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_attention_heads=HEADS,
        num_hidden_layers=2,
    )
    model, ids = _frozen(LlamaForCausalLM(config)), _tokens(batch)
    model(ids, output_hidden_states=True, use_cache=False)  # its one-time set-up takes a lock
    return model, lambda compiled: compiled(ids, output_attentions=True, use_cache=False).logits


def llama_134m(batch):
    """A step decodes 8 tokens, one at a time, with a static cache and the same warning_once."""
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(
        hidden_size=768, intermediate_size=2048, num_attention_heads=12, num_hidden_layers=12
    )
    model, cache = _frozen(LlamaForCausalLM(config)), StaticCache(config, max_cache_len=128)
    tokens = [_tokens(batch, 1) for _ in range(8)]
    model(tokens[0], cache=cache, output_hidden_states=True)  # sets up the cache too

    def step(compiled):
        cache.reset()
        for token in tokens:
            logits = compiled(token, cache=cache, output_attentions=True).logits
        return logits

    return model, step


def bart(batch):
    """Labels together with use_cache bring a warning on every step."""
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    both = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    config = BartConfig(vocab_size=VOCABULARY, d_model=WIDTH, **both)
    model, ids = _frozen(BartForConditionalGeneration(config)), _tokens(batch)
    return model, lambda compiled: compiled(ids, labels=ids, use_cache=True).loss


def reformer(batch):
    """A step is ten calls, one at each length. Each new length is logged as it is padded."""
    from transformers import ReformerConfig, ReformerModel

    config = ReformerConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        attention_head_size=WIDTH // HEADS,
        feed_forward_size=2 * WIDTH,
        attn_layers=["local"],
        local_attn_chunk_length=32,
        axial_pos_embds=False,
    )
    model = _frozen(ReformerModel(config))
    inputs = [_tokens(batch, length) for length in range(40, 60, 2)]

    def step(compiled):
        return torch.stack([compiled(ids, use_cache=False)[0].std() for ids in inputs])

    return model, step


def flux(batch):
    """A keyword that the attention processor ignores brings a warning in every block."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=HEADS,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    inputs = {
        "hidden_states": torch.randn(batch, LENGTH, 8),
        "encoder_hidden_states": torch.randn(batch, 16, WIDTH),
        "pooled_projections": torch.randn(batch, WIDTH),
        "timestep": torch.rand(batch),
        "img_ids": torch.rand(LENGTH, 3),
        "txt_ids": torch.zeros(16, 3),
        "joint_attention_kwargs": {"unused": None},
    }
    return _frozen(model), lambda compiled: compiled(**inputs).sample
