"""The system calls that the tracer knows. It stops a standby at any other."""

import os

# Each entry is a name, its number on x86-64, and its number in the kernel's generic table, if it is there.
# These act only on the process itself, or on a descriptor whose opening the tracer has let through.
_HARMLESS = """
    write:1:64 writev:20:66 pwrite64:18:68 pwritev:296:70 pwritev2:328:287 close:3:57 close_range:436:436 stat:4:
    fstat:5:80 lstat:6: newfstatat:262:79 statx:332:291 statfs:137:43 fstatfs:138:44 access:21: faccessat:269:48
    faccessat2:439:439 readlink:89: readlinkat:267:78 getdents:78: getdents64:217:61 getcwd:79:17 chdir:80:49
    fchdir:81:50 umask:95:166 getxattr:191:8 lgetxattr:192:9 fgetxattr:193:10 listxattr:194:11 llistxattr:195:12
    flistxattr:196:13 pread64:17:67 preadv:295:69 preadv2:327:286 readahead:187:213 fadvise64:221:223 sendfile:40:71
    copy_file_range:326:285 ftruncate:77:46 fallocate:285:47 fsync:74:82 fdatasync:75:83 dup:32:23 dup2:33:
    dup3:292:24 pipe:22: pipe2:293:59 memfd_create:319:279 poll:7: ppoll:271:73 select:23: pselect6:270:72
    epoll_create:213: epoll_create1:291:20 epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 epoll_pwait2:441:441
    eventfd:284: eventfd2:290:19 socket:41:198 socketpair:53:199 setsockopt:54:208 getsockopt:55:209
    getsockname:51:204 getpeername:52:205 recvmsg:47:212 shutdown:48:210 mmap:9:222 munmap:11:215 mremap:25:216
    mprotect:10:226 madvise:28:233 mincore:27:232 msync:26:227 brk:12:214 mlock:149:228 munlock:150:229
    mbind:237:235 set_mempolicy:238:237 get_mempolicy:239:236 membarrier:324:283 futex:202:98 futex_waitv:449:449
    set_robust_list:273:99 set_tid_address:218:96 rseq:334:293 arch_prctl:158: prctl:157:167 exit:60:93
    exit_group:231:94 wait4:61:260 waitid:247:95 pidfd_open:434:434 restart_syscall:219:128 rt_sigaction:13:134
    rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigpending:127:136 rt_sigtimedwait:128:137 rt_sigsuspend:130:133
    sigaltstack:131:132 pause:34: nanosleep:35:101 clock_nanosleep:230:115 clock_gettime:228:113
    clock_getres:229:114 gettimeofday:96:169 time:201: times:100:153 alarm:37: getitimer:36:102 setitimer:38:103
    sched_yield:24:124 sched_getaffinity:204:123 sched_getparam:143:121 sched_getscheduler:145:120
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 getpriority:140:141 getcpu:309:168 getpid:39:172
    getppid:110:173 gettid:186:178 getpgid:121:155 getpgrp:111: getsid:124:156 getuid:102:174 geteuid:107:175
    getgid:104:176 getegid:108:177 getresuid:118:148 getresgid:120:150 getgroups:115:158 capget:125:90 uname:63:160
    sysinfo:99:179 getrusage:98:165 getrlimit:97:163 setrlimit:160:164 prlimit64:302:261 getrandom:318:278
"""
# These are judged by their arguments, or are here so that the log can name them.
_JUDGED = """
    read:0:63 readv:19:65 lseek:8:62 recvfrom:45:207 ioctl:16:29 fcntl:72:25 flock:73:32 open:2: openat:257:56
    creat:85: mkdir:83: mkdirat:258:34 rmdir:84: unlink:87: unlinkat:263:35 rename:82: renameat:264:38
    renameat2:316:276 link:86: linkat:265:37 symlink:88: symlinkat:266:36 truncate:76:45 chmod:90: fchmod:91:52
    fchmodat:268:53 utimensat:280:88 connect:42:203 bind:49:200 listen:50:201 sendto:44:206 sendmsg:46:211
    clone:56:220 clone3:435:435 fork:57: vfork:58: execve:59:221 kill:62:129 tgkill:234:131
    sched_setaffinity:203:122
"""
_COLUMN = {"x86_64": 1, "aarch64": 2, "riscv64": 2}.get(os.uname().machine)


def _names_by_number(table: str) -> dict[int, str]:
    entries = (entry.split(":") for entry in table.split())
    return {int(entry[_COLUMN]): entry[0] for entry in entries if _COLUMN and entry[_COLUMN]}


HARMLESS = _names_by_number(_HARMLESS)
JUDGED = _names_by_number(_JUDGED)
