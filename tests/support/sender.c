// Stands for an engine's own signal code. Reads one command a line and answers each with "ok".
//
//   queue KEY                    msgget, once, as the engine does
//   ftok PATH ID                 the same, with libc's key
//   send FIRST LAST N TRIPLES    full-size messages with counters FIRST..LAST; blocks when full
//   counters SUFFIX              maps the step and the layer counter
//   pass                         starts a forward pass: layer = -1, then step + 1
//   layer L
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <unistd.h>

static struct {
  long type;
  int words[2 + 3 * 512];
} message = {.type = 1};

static void require(int condition, const char* what) {
  if (condition) return;
  perror(what);
  exit(1);
}

static int read_number(void) {
  int number;
  require(scanf("%d", &number) == 1, "number");
  return number;
}

static volatile int* map_counter(const char* kind, const char* suffix) {
  char name[512];
  snprintf(name, sizeof name, "splitwise_complete_prefilled_%s_%s", kind, suffix);
  const int fd = shm_open(name, O_CREAT | O_RDWR, 0666);
  require(fd >= 0 && ftruncate(fd, 4) == 0, name);
  return mmap(NULL, 4, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

int main(void) {
  char command[16], text[256];
  int queue = -1;
  volatile int *step = NULL, *layer = NULL;
  while (scanf("%15s", command) == 1) {
    if (!strcmp(command, "queue")) {
      queue = msgget(read_number(), IPC_CREAT | 0666);
    } else if (!strcmp(command, "ftok")) {
      require(scanf("%255s", text) == 1, "path");
      queue = msgget(ftok(text, read_number()), IPC_CREAT | 0666);
    } else if (!strcmp(command, "send")) {
      const int first = read_number(), last = read_number();
      message.words[0] = read_number();
      for (int i = 0; i < 3 * message.words[0]; ++i) message.words[2 + i] = read_number();
      for (message.words[1] = first; message.words[1] <= last; ++message.words[1]) {
        require(msgsnd(queue, &message, sizeof message.words, 0) == 0, "msgsnd");
      }
    } else if (!strcmp(command, "counters")) {
      require(scanf("%255s", text) == 1, "suffix");
      step = map_counter("step", text);
      layer = map_counter("layer", text);
    } else if (!strcmp(command, "pass")) {
      *layer = -1;
      *step = (*step + 1) % 100003;
    } else {
      *layer = read_number();
    }
    puts("ok");
    fflush(stdout);
  }
  return 0;
}
