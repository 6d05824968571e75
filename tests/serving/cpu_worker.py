"""vLLM's CPU worker, with attention, routing, input preparation and sampling in plain torch."""

import itertools

import torch
import vllm._custom_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

cpu_ops = getattr(vllm, "_cpu_ops", vllm._custom_ops)  # They moved after 0.26.


def replaces(owner):
    return lambda function: setattr(owner, function.__name__, function)


def requests(starts, states=None):
    """Each request's place in the batch, its row of the runner's state, and its tokens."""
    runs = [slice(*ends) for ends in itertools.pairwise(starts.tolist())]
    return zip(itertools.count(), range(len(runs)) if states is None else states.tolist(), runs)


def slots_of(blocks, positions, block_size):
    return blocks[positions // block_size] * block_size + positions % block_size


@replaces(cpu_ops)
def cpu_attn_get_scheduler_metadata(*_, **__):
    return None


@replaces(cpu_ops)
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


@replaces(cpu_ops)
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, seq_lens, **how):
    assert how["causal"] and how["alibi_slopes"] is None and not how["softcap"]
    for at, _, run in requests(how["query_start_loc"]):
        length, q = int(seq_lens[at]), query[run].transpose(0, 1)
        blocks = how["block_table"][at, : -(-length // key_cache.shape[2])]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        mask = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
        if how["sliding_window"] > 0:
            mask = mask.triu(length - q.shape[1] - how["sliding_window"] + 1)
        mask = torch.zeros(len(q), *mask.shape).masked_fill(~mask, -torch.inf)
        if how.get("s_aux") is not None:  # A sink is a key of zeros, with a score of its own.
            k, v = (torch.nn.functional.pad(t, (0, 0, 0, 1)) for t in (k, v))
            mask = torch.cat([mask, how["s_aux"].view(-1, 1, 1).expand(-1, q.shape[1], 1)], -1)
        attend, mask = torch.nn.functional.scaled_dot_product_attention, mask.to(q.dtype)
        output[run] = attend(q, k, v, mask, scale=how["scale"], enable_gqa=True).transpose(0, 1)


@replaces(vllm._custom_ops)
def topk_softmax(weights, ids, _, logits, renormalize=False, bias=None, *_others, **_named):
    scores = logits.float().softmax(-1)
    ids[:] = (scores if bias is None else scores + bias).topk(ids.shape[1]).indices
    weights[:] = scores.gather(1, ids.long())
    weights /= weights.sum(-1, keepdim=True) if renormalize else 1


@replaces(utils)
def dispatch_cpu_unquantized_gemm(layer, *_, **__):
    layer.cpu_linear = torch.nn.functional.linear


# Layers look these up as they are built, though they are told to use torch's.
for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new"):
    setattr(torch.ops._C, name, None)


@replaces(torch.ops._C)
def init_cpu_memory_env(nodes):
    pass


@replaces(torch.ops._C)
def compute_slot_mapping_kernel_impl(starts, positions, blocks, slots, block_size):
    for _, row, run in requests(starts):
        slots[run] = slots_of(blocks[row], positions[run], block_size)


# The rest are for the model runner that followed 0.26's.


@replaces(cpu_ops)
def compute_slot_mapping_cpu(blocks, slots, states, starts, positions, block_size, *_):
    for _, row, run in requests(starts, states):
        slots[run] = slots_of(blocks[row], positions[run], block_size)


@replaces(cpu_ops)
def gather_block_table_cpu(blocks, output, states, *_):
    output[: len(states)] = blocks[states]


@replaces(cpu_ops)
def prepare_prefill_inputs_cpu(ids, _, states, starts, tokens, prompt_lengths, done):
    for _, row, run in requests(starts, states):
        ids[run] = tokens[row, done[row] :][: run.stop - run.start]


@replaces(cpu_ops)
def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
    lengths.zero_()
    for at, row, run in requests(starts, states):
        positions[run] = done[row] + torch.arange(run.stop - run.start)
        lengths[at] = done[row] + run.stop - run.start


@replaces(cpu_ops)
def combine_sampled_and_draft_tokens_cpu(ids, states, last, starts, lengths, prompt_lengths, *_):
    for at, row, run in requests(starts, states):
        if lengths[at] > prompt_lengths[row]:
            ids[run] = last[row]
    return starts[1 : len(states) + 1].long() - 1


@replaces(cpu_ops)
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@replaces(cpu_ops)
def post_update_cpu(states, done, last, _, sampled, counts, rejected, starts, tokens, lengths):
    for at, row, run in requests(starts, states):
        done[row] += run.stop - run.start
        if counts[at]:
            tokens[row, lengths[row]] = last[row] = sampled[at, 0]
            lengths[row] += 1


@replaces(cpu_ops)
def get_prompt_logprobs_token_ids_cpu(count, starts, states, done, tokens):
    runs = requests(starts, states)
    return torch.cat(
        [tokens[r, done[r] + 1 :][: run.stop - run.start] for _, r, run in runs]
    ).long()


class TorchWorker(CPUWorker):
    """Importing it is what makes the replacements, in each worker's process."""
