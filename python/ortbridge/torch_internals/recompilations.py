"""What Dynamo is converting, and why, for the log."""

import re


def frame_name() -> str:
    """The function that Dynamo is converting, or "" outside Dynamo."""
    from torch._dynamo import symbolic_convert

    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator.f_code.co_name if translator else ""


def reason() -> str:
    """The guard that failed for the graph that was used last, or "" at a frame's first graph."""
    from torch._dynamo import utils

    metrics = getattr(utils.get_metrics_context(), "_metrics", {})
    text = str(metrics.get("recompile_reason") or "") if frame_name() else ""
    # It starts with the graph's number, and may end in a stack.
    return re.sub(r"^[\d/]+: |\s+#.*", "", text.partition("\n")[0])
