#include "types/dtype.h"
