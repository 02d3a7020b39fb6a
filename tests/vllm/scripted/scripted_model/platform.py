import functools

from vllm.platforms.interface import Platform, PlatformEnum

from . import RECORDS, record


class ScriptedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "scripted_model.worker.PlaybackWorker"
        if RECORDS:
            _record_chunks()

    @classmethod
    def get_device_name(cls, device_id=0):
        return "scripted"

    @classmethod
    def import_kernels(cls):
        """The wheel's kernels need CUDA."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """There is no attention backend."""


@functools.cache
def _record_chunks():
    """Record the size of each chunk that the engine hands to its server."""
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    @functools.wraps(generate)
    async def recording(self, prompt, sampling_params, *arguments, **options):
        async for output in generate(self, prompt, sampling_params, *arguments, **options):
            record("chunks", seed=sampling_params.seed, tokens=len(output.outputs[0].token_ids))
            yield output

    AsyncLLM.generate = recording
