# The tokenizers that llama.cpp can be told to be. `steps` are a tokenizer.json's normalizers, pre-tokenizers and model,
# in order, each with the settings that matter. `keys` go under tokenizer.ggml, and `differs` is told to the user.
- steps:
    - &words {type: ByteLevel, add_prefix_space: false, use_regex: true}
    - &merges {type: BPE, byte_fallback: false, ignore_merges: false}
  keys: {model: gpt2, pre: gpt-2}
- steps: [{type: Digits, individual_digits: true}, *words, *merges]
  keys: {model: gpt2, pre: smollm}
- steps:
    - type: Split
      behavior: Isolated
      invert: false
      pattern:
        Regex: |-
          (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
    - &bytes {type: ByteLevel, add_prefix_space: false, use_regex: false}
    - &whole_words_first {type: BPE, byte_fallback: false, ignore_merges: true}
  keys: {model: gpt2, pre: llama-bpe}
- steps:
    - {type: NFC}
    - type: Split
      behavior: Isolated
      invert: false
      pattern:
        Regex: |-
          (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
    - *bytes
    - *merges
  keys: {model: gpt2, pre: qwen2}
  differs: text that is not in Unicode's composed form (NFC)
- steps:
    - type: Split
      behavior: Isolated
      invert: false
      pattern:
        Regex: |-
          [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+
    - *bytes
    - *whole_words_first
  keys: {model: gpt2, pre: tekken}
  differs: combining marks, and capitals outside ASCII within a word
# Plain bytes. With nothing to merge, any way of splitting gives the same ids.
- steps: [*bytes, {type: BPE, merges: []}]
  keys: {model: gpt2, pre: smollm}
# SentencePiece's BPE.
- steps:
    - {type: Metaspace, replacement: ▁, prepend_scheme: first, split: false}
    - &pieces {type: BPE, byte_fallback: true, ignore_merges: false}
  keys: {model: llama, add_space_prefix: true}
  differs: text that starts with a space or follows a special token
- steps: [{type: Metaspace, replacement: ▁, prepend_scheme: always, split: false}, *pieces]
  keys: {model: llama, add_space_prefix: true}
  differs: text that starts with a space
- steps: [{type: Prepend, prepend: ▁}, &spaces {type: Replace, pattern: {String: " "}, content: ▁}, *pieces]
  keys: {model: llama, add_space_prefix: true}
- steps: [*spaces, {type: Split, pattern: {String: " "}}, *pieces]  # No space is left to split at.
  keys: {model: llama, add_space_prefix: false}
