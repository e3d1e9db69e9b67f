"""Has a real server preempt its running requests, which it then resumes from their tokens."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from glmpatch.evaluation.gate import recorder
from support.gpu_serving import say

ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache
# Generated between two preemptions, so that every request ends.
_TOKENS = 24


def with_preemptions(client, recording):
    """The recording, with its overlapping batches asked again while requests are preempted."""
    batches = recording.prompt_set.batches
    again = {n: batch for n, batch in enumerate(batches) if batch.arrival == "overlapping"}
    prompts = replace(recording.prompt_set, batches=list(again.values()))
    first = last = client.counters()
    due = 1  # With long drafts, a few short answers can end within one interval.
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(recorder.record_prompts, client, recording.source, prompts)
        while not asked.done():
            if ((now := client.counters()) - last)["vllm:generation_tokens_total"] >= due:
                client.request("/reset_prefix_cache?reset_running_requests=true", {})
                last, due = now, _TOKENS
            time.sleep(0.01)
    preemptions = (client.counters() - first)["vllm:num_preemptions_total"]
    say(f"{recording.source}: {preemptions} preemptions")
    assert preemptions
    answers = dict(enumerate(recording.answers)) | dict(
        zip(again, asked.result().answers, strict=True)
    )
    return recording.model_copy(update={"answers": list(answers.values())})
