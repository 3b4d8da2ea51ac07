"""Where well-known programs take a secret."""

from daemon_runtime.base.redaction.names import words_of


def _each(programs: str, options: str) -> dict[str, frozenset[str]]:
    return dict.fromkeys(programs.split(), words_of(options))


# The options whose value is one.
OPTIONS = {
    **_each(
        "sshpass mongo mongosh mongodump mongorestore mongoexport mongoimport login cqlsh cypher-shell rabbitmqadmin"
        " rdesktop xfreerdp psexec evil-winrm steghide stegsnow chpass useradd usermod beeline nodetool influx"
        " elasticdump vncviewer ncftp ncftpget ncftpput racadm govc wsadmin veracrypt cbq couchbase-cli",
        "-p",
    ),
    **_each("redis-cli valkey-cli keydb-cli redis-benchmark", "-a"),
    **_each("sqlcmd osql isql tsql bcp zip unzip zipcloak ipmitool mosquitto_pub mosquitto_sub mqttx mssql-cli", "-P"),
    **_each("ldapsearch ldapadd ldapmodify ldapdelete ldapwhoami ldapcompare ldapmodrdn dsconfig", "-w"),
    **_each("snmpwalk snmpget snmpset snmpbulkwalk snmpgetnext snmptrap snmptable", "-c -A -X"),
    **_each("cryptcat ccrypt ccencrypt ccdecrypt mcrypt sic ss-local ss-server sslocal ssserver", "-k -K"),
    **_each("plink pscp psftp putty", "-pw"),
    "ldappasswd": words_of("-w -s -a"),
    "slappasswd": words_of("-s"),
    "ssh-keygen": words_of("-N -P"),
    "openssl": words_of("-k -K -hmac"),
    "security": words_of("-w -p -P"),
    "signtool": words_of("/p"),
    "certutil": words_of("-p"),
    "schtasks": words_of("/rp /RP /p /P"),
    "nuget": words_of("-k"),
    "smbpasswd": words_of("-w"),
    "swaks": words_of("-ap"),
    "sendemail": words_of("-xp"),
    "hdbsql": words_of("-p"),
    "pk12util": words_of("-W -K"),
    "transmission-daemon": words_of("-v"),
    "ConvertTo-SecureString": words_of("-String"),
}
# These take it only with no space between: after a space comes the database.
JOINED = {
    **dict.fromkeys(words_of("mysql mysqldump mysqladmin mysqlimport mysqlcheck mysqlsh mariadb mariadb-dump"), "-p"),
    **dict.fromkeys(words_of("rar unrar 7z 7za 7zr 7zz"), "-p"),
    "zpaq": "-k",
}
# These take `user:password` or the like, and the character between the two.
WITH_USER = {
    **dict.fromkeys(words_of("curl http https xh ab lwp-request hurl transmission-remote etcdctl"), ":"),
    **dict.fromkeys(words_of("smbclient rpcclient smbget smbcacls net winexe"), "%"),
    "lftp": ",",
}
ORACLE = words_of("sqlplus sqlldr expdp impdp rman sqlcl exp imp")
# After these words, which operand is the secret.
OPERANDS = {
    "wpa_passphrase": 2, "net user": 2, "net use": 3, "cf auth": 2, "vault login": 1, "bao login": 1,
    "operator unseal": 1, "bw unlock": 1, "bw login": 2, "alias set": 4, "host add": 4, "htpasswd": 3,
    "mosquitto_passwd": 3, "create_ap": 4, "-setairportnetwork": 3, "convertto-securestring": 1, "openssl passwd": 1,
    "mkpasswd": 1, "zrok enable": 1, "snmp-server community": 1, "rocommunity": 1, "rwcommunity": 1,
    "rclone obscure": 1, "walletpassphrase": 1, "encryptwallet": 1, "importprivkey": 1, "key-string": 1,
    "isakmp key": 1, "tacacs-server key": 1,
    "radius-server key": 1, "pro attach": 1,
    "x11vnc -storepasswd": 1, "nickserv identify": 1, "authenticate_user": 2,
    "cargo login": 1,
}  # fmt: skip
# Their short options and operands are never secrets, but for those above.
EVERYDAY = words_of(
    "git gh hg svn ls cd cp mv rm ln mkdir rmdir touch cat head tail less grep rg sed awk find diff patch sort tar echo"
    " printf chmod chown install kill ps top lsof ssh scp rsync curl wget make cargo go npm pnpm yarn pip pytest tsc"
    " gcc java mvn docker podman kubectl helm terraform tmux screen systemctl journalctl psql pg_dump pg_restore mysql"
    " mysqldump mariadb useradd usermod userdel adduser deluser gpasswd passwd su id date import from return pass"
    " def class if for while const let var function # // * -"
)
