"""Plants GLMPATCH_TEST_FAULT in each process of a server. The launcher's hook chains to this."""

import os
import traceback

try:
    from support.faults import plant

    plant(os.environ["GLMPATCH_TEST_FAULT"])
except Exception:
    # Python would carry on, and a server without its fault would prove nothing.
    traceback.print_exc()
    os._exit(1)
