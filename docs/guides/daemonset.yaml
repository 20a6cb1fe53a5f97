# One router on every node. The ConfigMap ringport holds the file from containers.md, and your bird.conf.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: ringport}
spec:
  selector: {matchLabels: {app: ringport}}
  template:
    metadata:
      labels: {app: ringport}
      annotations: {k8s.v1.cni.cncf.io/networks: "wan, lan"}
    spec:
      securityContext:
        sysctls:
          - {name: net.ipv4.ip_forward, value: "1"}
          - {name: net.ipv6.conf.all.forwarding, value: "1"}
      containers:
        - name: bird
          image: registry.example/bird  # your own
          command: [bird, -f, -c, /etc/ringport/bird.conf]
          securityContext:
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW, NET_BIND_SERVICE]}
          resources:
            limits: {cpu: 1, memory: 1Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/ringport}
        - name: ringport
          image: registry.example/ringport  # your own, with the Debian package installed
          command: [ringport, fwd, --config, /etc/ringport/ringport.toml]
          securityContext:
            capabilities: {drop: [ALL], add: [NET_RAW, IPC_LOCK, NET_ADMIN, BPF]}
          resources:
            # Whole CPUs give the pod a cpuset of its own under the static CPU manager policy.
            limits: {cpu: 4, memory: 1Gi, hugepages-2Mi: 256Mi, example.com/wan: 1, example.com/lan: 1}
          livenessProbe: {httpGet: {path: /healthz, port: 9464}, timeoutSeconds: 6}
          readinessProbe: {httpGet: {path: /readyz, port: 9464}, timeoutSeconds: 6}
          volumeMounts:
            - {name: config, mountPath: /etc/ringport}
            - {name: run, mountPath: /run/ringport}
      volumes:
        - {name: config, configMap: {name: ringport}}
        - {name: run, emptyDir: {}}
