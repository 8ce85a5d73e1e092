// Lets Ctrl-C end a run between two nodes. Python's own handler would wait for the run's end.
#pragma once

#include <onnxruntime_c_api.h>

namespace ortbridge::runtime {

// From now on SIGINT ends this thread's run, then goes on to the present handler. Whoever sets
// another handler later replaces both.
void end_runs_on_interrupt();

// The options for a run that this thread is about to start. They may be null.
const OrtRunOptions* interruptible_run();

}  // namespace ortbridge::runtime
