"""Tests that fail on other releases of PyTorch than the pinned one, for that release's faults."""

import torch

# Starts the reason of a test that fails only sometimes.
RACE = "a race: "

_GAPS = {
    "2.10": {
        "test_bad_data_raises_and_the_function_still_works[one_hot]": (
            "one_hot is traced without its check of the classes"
        ),
        "test_a_python_float_counts_as_the_default_dtype": "Dynamo cannot bucketize a number",
        "test_searches_and_nansum_convert_as_eager_does": "eager has no integer nansum",
        "test_kernels[order1-paddings]": "the traced strides are not eager's",
        "test_fast_paths_of_torch_nn": "the traced strides are not eager's",
        "test_finds_a_fault_that_only_a_fusion_has": "Dynamo refuses a graph that ends in autocast",
        "test_a_skipped_function_is_reported_each_time": "Dynamo names the function, not the line",
        **dict.fromkeys(
            [f"test_a_random_program_at_other_sizes[{seed}]" for seed in (1, 6, 14, 15, 20)],
            "torch.export takes the parts of tensor_split to depend on data",
        ),
        **dict.fromkeys(
            [
                "test_unique_compiles",
                *(f"test_unique[{ops}]" for ops in ("standard", "contrib", "native")),
            ],
            "the indices of unique along a dimension are traced as floats",
        ),
        **dict.fromkeys(
            [f"test_frozen_weights_that_move_are_prepared_again[swap-{x}]" for x in (False, True)],
            "Dynamo holds weak references to parameters, which then cannot be swapped",
        ),
        **dict.fromkeys(
            [
                f"test_eight_threads_share_a_model_from_its_first_call[{mode}]"
                for mode in ("live", "frozen", "training")
            ],
            RACE + "Dynamo raises in all threads while one of them traces",
        ),
        "test_a_slice_of_opinfo_agrees_with_eager": "the traced strides of FFTs are not eager's",
        "test_a_compiled_step": "Dynamo cannot set an optimizer's attribute",
        **dict.fromkeys(
            [f"test_functions_scans_and_writes_to_inputs[{x}]" for x in ("function", "reversal")],
            "Dynamo hands a Function's graphs other arguments, so they have no double backward",
        ),
        "test_on_ranks[2-values_and_gradients_are_eagers]": (
            "eager cannot differentiate all_gather_tensor on axis 1"
        ),
    },
    "2.14": {
        "test_a_product_of_python_integers_does_not_wrap": "Python multiplies, outside the graph",
    },
    "2.16": {
        "test_scripted_module": "torch.jit.script is gone",
        "test_a_product_of_python_integers_does_not_wrap": "Python multiplies, outside the graph",
    },
}

# The reason, by the test's name.
GAPS = _GAPS.get(".".join(torch.__version__.split(".")[:2]), {})
