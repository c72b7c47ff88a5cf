# Runs each block on a new node with the shipped include files. One port serves the API (for the Host
# localhost) and the proxy (for any other). The same port on 127.0.0.2 and ::1 is an origin.
#
# Extra sections:
#   --- sites, --- domains   a map to PUT before the block's requests
#   --- toml                 additional lines of the config file
#   --- proxy_config         additional directives for the proxy's server block
#   --- before_init          Lua to run in the master before Waypost's init
package Waypost;

use Test::Nginx::Socket -Base;

use Cwd qw(getcwd);
use File::Temp qw(tempdir);
use HTTP::Tiny;

my $repository_root = getcwd();
my $port = server_port();
my $password = 'sesame';
my $password_hash = '$2b$04$.JrmIWM7k9rdYcjXUMW.Jeb3D2WBj2IxJbhM21d/pdgclZ4vrmCi.';

sub read_file ($) {
    open my $file, '<', $_[0] or die "cannot read $_[0]: $!";
    return join('', <$file>) =~ s/\n\z//r;
}

sub write_config ($) {
    my $extra_toml = shift;
    my $dir = tempdir(CLEANUP => 1);
    open my $file, '>', "$dir/config.toml" or die "cannot write in $dir: $!";
    print $file <<"END";
control.domain = "edge.zone.test"
auto_proxy = { address_prefix = "fdaa:1", host_prefixes = ["site-", "*-vm-"] }
auth.password_hash = '$password_hash'
cluster.state_path = "$dir/none.json"
tls.wildcard_domain = "*.zone.test"
tls.fullchain_file = "$dir/unused.pem"
tls.private_key_file = "$dir/unused.pem"
waypost.state_dir = "$dir/state"
waypost.run_dir = "$dir/run"
waypost.origin_http_port = $port
$extra_toml
END
    return "$dir/config.toml";
}

sub put_map ($$) {
    my ($map, $json) = @_;
    my $response = HTTP::Tiny->new(no_proxy => ['127.0.0.1'])->put("http://127.0.0.1:$port/v1/$map", {
        headers => { Authorization => "Bearer $password" },
        content => $json =~ s/\$PORT/$port/gr,
    });
    die "PUT /v1/$map: $response->{content}" unless $response->{success};
}

add_block_preprocessor(sub {
    my $block = shift;
    my $config = write_config($block->toml // '');
    my $lua_path = read_file("$ENV{WAYPOST_RUNTIME}/lua-path");
    my ($http, $server, $proxy_config, $before_init) =
        map { $block->$_ // '' } qw(http_config config proxy_config before_init);

    $block->set_value(config => "include $repository_root/nginx/api.conf;\n$server");
    $block->set_value(http_config => <<"END");
    lua_package_path "$repository_root/lua/?.lua;$lua_path;";
    lua_package_cpath "$repository_root/target/release/?.so;;";
    init_by_lua_block {
        $before_init
        require("resty.waypost").init({ config = "$config" })
    }
    init_worker_by_lua_block { require("resty.waypost").init_worker() }
    include $repository_root/nginx/http.conf;

    server {
        listen 127.0.0.1:$port;
        server_name "~^(?!127[.]0[.]0[.]1\$)";
        include $repository_root/nginx/proxy.conf;
        $proxy_config
    }
    server {
        listen 127.0.0.2:$port;
        listen [::1]:$port;
        server_name origin;
        return 200 "\$server_addr \$host \$request_uri #\$connection_requests\\n";
    }
    $http
END
    $block->set_value(config => "server_name 127.0.0.1;\n" . $block->config);

    my @maps = grep { defined $block->$_ } qw(sites domains);
    $block->set_value(init => join '', map { "Waypost::put_map('$_', q~${\ $block->$_}~);" } @maps);
    $block->set_value(more_headers => "Authorization: Bearer $password") unless defined $block->more_headers;
    $block->set_value(no_error_log => "[error]\n[crit]\n[alert]")
        unless defined $block->no_error_log || defined $block->must_die;
});

master_on();
workers(2);
log_level('warn');
no_root_location();
no_long_string();

1;
