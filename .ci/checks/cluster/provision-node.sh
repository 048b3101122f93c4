#!/usr/bin/env bash
# Provisions a node with images, volumes, PostgreSQL and a metrics API, then runs the cluster test.
set -euo pipefail
work_directory=$1
binary_directory=$2
python=$3
NODE_IP=10.244.0.1

buildah=(buildah --root "$work_directory/images" --runroot /run/images --storage-driver vfs)
"${buildah[@]}" bud --quiet --pull-never --isolation chroot --build-context binaries="$work_directory/binaries" \
  -f deploy/Dockerfile -t localhost/raincheck:test .
"${buildah[@]}" push --quiet localhost/raincheck:test "docker-archive:$work_directory/image.tar:localhost/raincheck:test"
ctr -n k8s.io images import "$work_directory/image.tar"

mkdir -p "$work_directory/busybox/bin"
cp /bin/busybox "$work_directory/busybox/bin"
for applet in sh find rm ls touch nc; do ln -s busybox "$work_directory/busybox/bin/$applet"; done
printf 'FROM scratch\nCOPY bin /bin\n' >"$work_directory/busybox/Dockerfile"
load-image localhost/busybox:test "$work_directory/busybox"

kubectl create -f - <<CLASS
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
CLASS
for volume in a b c; do
  mkdir "$work_directory/$volume"
  kubectl create -f - <<VOLUME
apiVersion: v1
kind: PersistentVolume
metadata: {name: $volume}
spec:
  storageClassName: local
  capacity: {storage: 50Gi}
  accessModes: [ReadWriteOnce]
  local: {path: $work_directory/$volume}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
VOLUME
done

PATH="$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH"
install -d -o postgres /var/lib/postgresql
(
  cd /var/lib/postgresql
  runuser -u postgres -- initdb --no-sync --auth=trust data >/dev/null
  echo "hostssl all all $NODE_IP/24 trust" >>data/pg_hba.conf
  runuser -u postgres -- openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=database \
    -addext "subjectAltName=IP:$NODE_IP" -keyout data/server.key -out data/server.crt 2>/dev/null
  runuser -u postgres -- pg_ctl -D data -l log -o "-l -h $NODE_IP -k /var/lib/postgresql" start
)

openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=metrics -keyout - 2>/dev/null >"$work_directory/metrics.pem"
"$python" -B .ci/checks/cluster/metrics_api.py $NODE_IP "$work_directory/metrics.pem" 2>/dev/null &
kubectl create -f - <<METRICS
apiVersion: v1
kind: Service
metadata: {name: metrics}
spec: {type: ExternalName, externalName: node1}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  service: {namespace: default, name: metrics, port: 4443}
  group: metrics.k8s.io
  version: v1beta1
  insecureSkipTLSVerify: true
  groupPriorityMinimum: 100
  versionPriority: 100
METRICS
kubectl wait --for=condition=Available apiservice/v1beta1.metrics.k8s.io

"$python" -B deploy/test/cluster.py --kubeconfig "$KUBECONFIG" --binaries "$binary_directory" \
  --postgres "postgres://postgres@$NODE_IP/postgres?sslmode=verify-full" \
  --postgres-ca /var/lib/postgresql/data/server.crt \
  --set image.repository=localhost/raincheck,image.tag=test,image.pullPolicy=Never \
  --set backup.pruneImage=localhost/busybox:test --set resources.requests.cpu=10m,resources.requests.memory=64Mi \
  "${@:4}"
