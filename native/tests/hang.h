#pragma once

#include <unistd.h>

// A hang is a failure too: SIGALRM ends the run unless this is called again in time.
inline void restart_hang_alarm() { alarm(300); }
