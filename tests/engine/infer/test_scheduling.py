"""What the paged cache saves, and how few programs the decoder compiles."""

import random
from contextlib import contextmanager

import jax
import numpy as np
from references import CONFIGS, save_reference

from maxdeck.engine.infer.decoding import open_decoder
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.infer.pages import PageTables
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.sampler import Sampling


def scheduler(length, layers=2, **keys):
    save_reference(("llama", CONFIGS["llama2"][1] | {"num_hidden_layers": layers}), f"model{layers}")
    return open_decoder(inference_config(f"model{layers}", keys), jax.devices()[:1], None, length=length).scheduler


def mixed(count, longest_prompt, most_new, **settings):
    draw = random.Random(0)
    prompts = ([draw.randrange(90) for _ in range(draw.randint(1, longest_prompt))] for _ in range(count))
    return [GenerationRequest(prompt, draw.randint(most_new // 8, most_new), **settings) for prompt in prompts]


@contextmanager
def traced_functions():
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_mixed_requests_run_in_a_quarter_of_the_memory_that_whole_contexts_take():
    paged = scheduler(2048, kv_cache_tokens=4 * 2048)
    shape = paged.slots.model.layers.shapes[0].attention
    one_token = 2 * 2 * shape.kv_heads * shape.head_dim * 4  # Layers, keys and values, and bytes.
    assert sum(x.nbytes for x in jax.tree.leaves(paged.slots.caches)) == 4 * 2048 * one_token
    replies = [paged.submit(request) for request in mixed(32, 256, 128)]
    most_decoding = 0
    while paged.is_busy:
        paged.step()
        most_decoding = max(most_decoding, sum(bool(x.tokens) and not x.finish_reason for x in replies))
    assert most_decoding >= 4 * 4


def test_after_the_warm_up_the_model_is_not_compiled_again():
    warm = scheduler(64, decode_slots=4, prefill_chunk_size=16)
    with traced_functions() as names:
        steps = [*warm.warm_up()]
        assert steps[-1] == (len(steps), len(steps)) and any("prefill_or_decode" in name for name in names)
        names.clear()
        list(warm.run([*mixed(9, 40, 16), *mixed(5, 40, 16, sampling=Sampling(1.0))]))
    assert not [name for name in names if "prefill_or_decode" in name]


def test_a_deep_model_compiles_no_more_programs_than_a_shallow_one():
    counts = []
    for layers in (2, 20):
        fresh = scheduler(64, layers, decode_slots=1)
        with traced_functions() as names:
            list(fresh.run([GenerationRequest([1, 2, 3], 3)]))
        counts.append(sum("prefill_or_decode" in name for name in names))
    assert counts == [2, 2]


def test_each_slot_reads_its_own_tokens_whatever_is_shared_and_no_page_is_lost():
    draw, size = random.Random(0), 4
    tables, memory, expected = PageTables(5, 24, 14, size), np.zeros((14, size), int), [[] for _ in range(5)]
    for token in range(1, 2000):
        slot, source = draw.randrange(5), draw.randrange(5)
        start = len(expected[slot])
        stop = min(start + draw.randint(1, 6), 24)
        if start == stop or draw.random() < 0.3:
            expected[slot] = expected[source][: draw.randint(0, len(expected[source]))]
            tables.share(slot, source, len(expected[slot]))
        elif tables.reserve(slot, start, stop):
            copies = tables.take_copies()
            memory[[*copies]] = memory[[*copies.values()]]
            for position in range(start, stop):
                memory[tables.tables[slot, position // size], position % size] = token
                expected[slot].append(token)
        for table, tokens in zip(tables.tables, expected, strict=True):
            assert memory[table].ravel()[: len(tokens)].tolist() == tokens
        in_use = {page for table, held in zip(tables.tables, tables.held, strict=True) for page in table[:held]}
        assert len(in_use) + tables.free_pages == 14
