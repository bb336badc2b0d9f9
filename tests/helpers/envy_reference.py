"""transformers has no Envy, so the suite gets one made of its Qwen3-MoE. test_maxtext_peer.py checks MaxText's own."""

import transformers
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen


class EnvyConfig(transformers.Qwen3MoeConfig):
    model_type = "envy"


class EnvyLayer(qwen.Qwen3MoeDecoderLayer):
    def forward(self, x, **given):
        x = x + self.self_attn(hidden_states=self.input_layernorm(x), **given)[0]
        return x + self.post_feedforward_layernorm(self.mlp(self.post_attention_layernorm(x)))


class EnvyForCausalLM(qwen.Qwen3MoeForCausalLM):
    config_class = EnvyConfig

    def __init__(self, config):
        config.decoder_sparse_step, config.norm_topk_prob = config.interleave_moe_layer_step, True
        super().__init__(config)
        for layer in self.model.layers:
            layer.post_feedforward_layernorm = qwen.Qwen3MoeRMSNorm(config.hidden_size, config.rms_norm_eps)
            layer.__class__ = EnvyLayer
        if config.tie_word_embeddings:
            self.lm_head.register_forward_hook(lambda head, _, logits: logits * head.in_features**-0.5)


transformers.AutoConfig.register("envy", EnvyConfig)
transformers.AutoModelForCausalLM.register(EnvyConfig, EnvyForCausalLM)
