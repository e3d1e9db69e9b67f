from glmpatch_kernels.toy import op

from glmpatch.ops.adoption import Slot
from glmpatch.patching import receipts

STATE = Slot("toy")


def run_linear(original):
    def forward(linear, x):
        if (choices := STATE.get(linear)) and (config := choices[len(x)]):
            receipts.launched("toy", "copy")
            x = op.copy(x, config)
        return original(linear, x)

    return forward
