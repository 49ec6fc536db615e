#!/bin/busybox sh
# The first process of the Bochs guest. Of the serial ports, ttyS0 is the kernel's, ttyS1 and
# ttyS2 carry the command's two streams, and ttyS3 tells the host how the boot and each run ended.
set -e
/bin/busybox --install -s /bin
mkdir -p /cdrom /dev /proc /sys /tmp
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
mkdir /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

for module in /modules/*; do insmod "$module"; done
until [ -e /dev/sr0 ]; do sleep 0.01; done
mount -t iso9660 -o ro /dev/sr0 /cdrom
for port in 1 2 3; do stty -F /dev/ttyS$port raw clocal 115200; done
echo 0 >/dev/ttyS3
set +e

# Pipes keep the command from taking the ports for terminals. Closing a port waits until all is
# sent, so the status comes after the output.
run() {
    sleep 1 # for the host to announce the run
    {
        { (cd /checkout && exec env "$@") </dev/null 2>&1 >&3 3>&-; echo $? >/status; } |
            cat >/dev/ttyS2 3>&-
    } 3>&1 | cat >/dev/ttyS1
    cat /status >/dev/ttyS3
}

. /job
