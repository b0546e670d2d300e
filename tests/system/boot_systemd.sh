#!/bin/sh
# Become a throwaway systemd, with a journal and root's user manager and no other unit.
# It must be run as the first process of new mount, PID, cgroup, UTS and IPC namespaces.
set -eu

for folder in /run /etc/systemd/system /var/cache /var/log; do
  mount -t tmpfs -o mode=755 tmpfs "$folder"
done
# As the first process it would tune the kernel and take the console, which are not ours.
for folder in /proc/sys /sys; do
  mount --bind "$folder" "$folder"
  mount -o remount,bind,ro "$folder"
done
[ ! -e /dev/console ] || mount --bind /dev/null /dev/console
mount -t cgroup2 none /sys/fs/cgroup
mount --make-rshared /  # only with our own children; credentials arrive that way

mkdir -p /run/units /run/generators /run/user/0
cd /run/units
cp /lib/systemd/system/systemd-journald.socket /lib/systemd/system/systemd-journald.service .
mkdir systemd-journald.service.d
printf '[Service]\nSockets=\nSockets=systemd-journald.socket\n' >systemd-journald.service.d/alone.conf
for target in sysinit basic sockets multi-user network-online shutdown; do
  printf '[Unit]\nDefaultDependencies=no\n' >"$target.target"
done
printf '[Unit]\nWants=systemd-journald.service user.service\n' >default.target
cat >user.service <<'UNIT'
[Unit]
After=systemd-journald.service
[Service]
Type=notify
Delegate=yes
Environment=XDG_RUNTIME_DIR=/run/user/0 XDG_CONFIG_HOME=/run/config
ExecStart=/usr/bin/env -u SYSTEMD_UNIT_PATH /lib/systemd/systemd --user --unit=basic.target
UNIT

exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units \
  SYSTEMD_GENERATOR_PATH=/run/generators /lib/systemd/systemd --system
