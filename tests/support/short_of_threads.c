// Preloaded, it lets as many more threads start as the file $THREADS_LEFT says, if that exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) {
  FILE* file = fopen(getenv("THREADS_LEFT"), "r+");
  if (file) {
    const int left = fgetc(file);
    rewind(file);
    if (left > '0') fputc(left - 1, file);
    fclose(file);
    if (left <= '0') return EAGAIN;
  }
  __typeof__(pthread_create)* real = dlsym(RTLD_NEXT, "pthread_create");
  return real(thread, attributes, body, argument);
}
