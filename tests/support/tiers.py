"""Which tests `make test` leaves to `make test-long`, beside those that are marked `long`."""

import collections
import re
import zlib

# These folders test the transports themselves, so each case there runs on all of them.
OF_TRANSPORTS = ("comm", "process_group")

# In these files each case starts a job and waits for it to fail. So a test runs with each value of
# each parameter, but not with every combination of them.
OF_FAULTS = ("test_faults.py", "test_pair_faults.py")

# Slow tests, and a pattern for those of their cases that `make test` keeps. With None it keeps
# none, since a quicker test makes the same kind of check.
SAMPLED = {
    "test_training_and_generating": r"\(2, 2\)-shm",
    "test_a_checkpoint_from_5_ranks_resumes_on_2": None,
    "test_the_census": "-(LORA|LORA dora|IA3|LOHA|PREFIX_TUNING)]|gpu",
    "test_trl_matches_one_process": r"\[(SFT|DPO|GRPO|DPO, data and tensor)]",
    "test_sentence_transformers_match_one_process": "ranking",
    "test_they_match_one_process": "audio",
    "test_a_killed_save_leaves_the_old_model_or_the_new": "100KB-1GB-0.1",
    "test_memory_stays_within_the_share_and_the_largest_tensor": "experts",
    "test_there_and_back": "Mixtral.*100KB-3|GPT2.*50GB-4",
    "test_the_trainer_follows_the_stock_one_and_resumes_on_other_ranks": r"\(2, 2\)",
    "test_any_module_trains_saves_and_resumes": "round a sharded body",
    "test_the_later_of_two_runs_in_one_folder_is_resumed": r"\[stock]",
    "test_a_compiled_model_is_saved_under_its_own_names": None,
    "test_a_plain_model_compiles_once_beside_a_sharded_one": None,
    "test_the_command_shows_a_70b_model": None,
    "test_smollm2_is_dealt_fairly": r"\(1, 1, 1, 1, 1\)|0.7",
    "test_lora": "GPT2|gpu",
    "test_gpt2": "spawn",
    "test_narrower_vector_instructions": None,  # ctest runs the kernels of each set
    "test_destroying_a_group_ends_its_pending_calls": "shm",
    "test_destroying_a_group_ends_its_pending_receives_and_a_forked_worker_is_no_rank": "c10d",
    "test_async_returns_and_computes_before_the_peer_arrives": "gpu|backend.*32|hosts.*16",
    "test_spawn_returns_whole_tensors_and_refuses_pieces": None,
    "test_a_script_under_torchrun_may_end_without_destroying_its_group": "DETAIL",
    "test_without_shared_memory_auto_falls_back_and_shm_explains": "no memory",
    "test_soak": "shm|ours",
    "test_vocab_and_ops": "False|gpu",
    "test_each_way_gives_one_graph_of_the_whole_step": r"-(torch|model)\.compile]",
    "test_training_with_dropout_checkpointing_and_a_new_adapter": "torch.compile",
    "test_generate_decodes_through_the_compiled_step": "anyshard.compile|torch.compile",
    "test_other_ways_of_decoding": None,
    "test_training_matches_one_process": r"\[(3-(shm|gateways|gpu)|4-(c10d|ours|gpu hosts))]",
    "test_five_two_and_no_passes": r"\[(4-(shm|hosts|gpu)|3-(c10d|backend|gpu hosts))]",
    "test_like_layers_share_a_graph": "shm-2-(torch.compile|one graph|after)|c10d-2-in place before",
    "test_the_trainer_deals_examples_and_resumes_on_another_mesh": r"\[(causal|own loss|masked)]",
    "test_two_jobs_load_train_generate_and_save": "shm.*data seq|c10d.*tensor data|gpu.*data tensor",
    "test_three_jobs": None,
    "test_an_error_on_one_rank_reaches_all_and_nothing_is_lost": (
        "shm-(3-caught|4-backward)|c10d-(3-forward|4-before|4-after)|gpu-4-forward"
    ),
    "test_random_steps": r"(shm-[35]|gateways-5|c10d-4|gpu-4)-0]|(shm-4|backend-3|gpu-3)-1]",
    "test_sequence_builds_no_mask_for_documents_and_windows": "shm-3-(Llama|GPT2)|c10d-5-Mis|gpu-3-Gem",
    "test_twenty_batch_sizes_and_lengths_take_two_graphs": "shm-3-None|gpu-4-None",
    "test_each_format_loads_saves_and_loads_again": r"shm|\[(gptq ordered|fp8|w4 with zeros)-2-gpu",
    "test_experts_and_fused_or_transposed_projections": "shm|mxfp4",
    "test_rounding_as_it_is_read": "shm|Llama",
    "test_lora_trains_and_merges": "ordered.*-3-shm|awq.*gpu",
    "test_packed_weights_compile": "rounded-3-shm|ordered-2-gpu",
    "test_fewer_groups_than_ranks": "w8-1|ordered|awq",
    "test_generate_batch_gives_every_rank_the_results": "shm|GptOss|Mistral",
    "test_when_a_rank_dies": "own-1|torchrun-0",
    "test_a_model_that_cannot_be_loaded_is_one_line": None,
}


def _is_sampled_out(item):
    if item.originalname not in SAMPLED:
        return False
    pattern = SAMPLED[item.originalname]
    return pattern is None or not re.search(pattern, item.name)


def _case_of(item):
    """All that tells a test's cases apart, but for where they run. None unless it is `on_ranks`."""
    given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if not {"ranks", "transport"} <= set(given) or item.originalname in SAMPLED:
        return None
    transport = given.pop("transport")
    place = transport if item.path.parent.name in OF_TRANSPORTS else transport.startswith("gpu")
    others = item.callspec.id.replace(f"{transport}-{given['ranks']}", "", 1)
    return item.path.name, item.originalname, place, others


def _on_other_ranks(items):
    """A case runs on one of its numbers of ranks and one of its transports, picked by its name."""
    for case, alike in _grouped(items, _case_of).items():
        kept = alike[zlib.crc32(repr(case).encode()) % len(alike)]
        yield from (item for item in alike if item is not kept)


def _fault_test_of(item):
    is_one = item.path.name in OF_FAULTS and item.originalname not in SAMPLED
    return is_one and hasattr(item, "callspec") and (item.path.name, item.originalname)


def _further_combinations(items):
    for left in _grouped(items, _fault_test_of).values():
        values = {item: set(map(repr, item.callspec.params.items())) for item in left}
        unseen = set.union(*values.values())
        while unseen:
            kept = max(left, key=lambda item: len(values[item] & unseen))
            left.remove(kept)
            unseen -= values[kept]
        yield from left


def _grouped(items, key_of):
    groups = collections.defaultdict(list)
    for item in items:
        if key := key_of(item):
            groups[key].append(item)
    return groups


def long_among(items):
    return [*filter(_is_sampled_out, items), *_on_other_ranks(items), *_further_combinations(items)]
