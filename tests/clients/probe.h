#pragma once

/* The sum of one counter over the plugin's open interfaces. The built-in srd has none, so gives 0. */
long srd_counter(const char *name);
